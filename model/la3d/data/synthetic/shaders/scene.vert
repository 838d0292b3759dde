#version 330
uniform mat3 rotation;
uniform vec3 extents, center;
uniform vec4 intrinsics;  // focal lengths and principal point, in clip units
uniform float tile_size; // texture period in meters; 0 uses the mesh's texture coordinates
in vec3 position, normal;
in vec2 uv;
out vec3 point, surface_normal;
out vec2 texture_uv;

void main() {
    vec3 local = position * extents;
    point = rotation * local + center;
    surface_normal = rotation * normal;
    vec3 weights = abs(normal);
    vec2 planar_uv = weights.y > max(weights.x, weights.z) ? local.xz : weights.x > weights.z ? local.zy : local.xy;
    texture_uv = tile_size > 0.0 ? planar_uv / tile_size : vec2(uv.x, -uv.y);
    gl_Position = vec4(intrinsics.xy * point.xy + intrinsics.zw * point.z, point.z * 1.0001 - 0.1, point.z);
}
