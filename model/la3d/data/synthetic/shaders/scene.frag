#version 330
uniform sampler2D image;
uniform vec3 color, light_position;
uniform vec4 ground; // the gravity direction, and the camera's height in meters
uniform vec4 light;  // ambient, direct, gloss, and the instance id
in vec3 point, surface_normal;
in vec2 texture_uv;
layout(location = 0) out vec4 fragment_color;
layout(location = 1) out vec2 depth_and_instance;

void main() {
    vec4 texel = texture(image, texture_uv);
    if (texel.a < 0.4) discard;
    vec3 n = normalize(surface_normal), view = normalize(-point), to_light = normalize(light_position - point);
    n = dot(n, view) < 0.0 ? -n : n;
    float up = -dot(n, ground.xyz), elevation = ground.w - dot(point, ground.xyz);
    // Upright surfaces darken toward the ground, as they do under real ambient light.
    float ambient_occlusion = up > 0.9 ? 1.0 : clamp(0.6 + elevation, 0.6, 1.0);
    float diffuse = light.x * (0.8 + 0.2 * up) + light.y * max(dot(n, to_light), 0.0);
    float specular = light.z * pow(max(dot(n, normalize(view + to_light)), 0.0), 24.0);
    fragment_color = vec4(texel.rgb * color * diffuse * ambient_occlusion + specular, 1.0);
    depth_and_instance = vec2(point.z, light.w);
}
