"""The pipeline's input: what the robot's sensors captured at one instant."""

from dataclasses import dataclass, field, replace

from la3d.geometry.camera import Camera
from la3d.geometry.poses import Pose
from la3d.utils.arrays import Array

MIN_CAMERA_HEIGHT_M = 0.01  # a lower camera means that the ground frame is at the camera


@dataclass(frozen=True, kw_only=True, eq=False)
class SensorFrame:
    """One image with its calibration, as a camera topic, a bag or an annotation file gives it."""

    image: Array
    """(height, width, 3) uint8 RGB."""
    camera: Camera
    depth: Array | None = None
    """(height, width) float metres, aligned with `image`."""
    stamp_s: float = 0.0
    camera_pose: Pose = field(default_factory=Pose)
    """The camera in the output frame. It is the identity except for a camera of a stereo pair."""

    def with_ground(self, ground_pose: Pose) -> "SensorFrame":
        """Add gravity and height. `ground_pose` is the output frame in one whose z is height."""
        pose = ground_pose @ self.camera_pose
        x, y, z = (-pose.rotation[2]).tolist()
        height = float(pose.position[2]) if pose.position[2] > MIN_CAMERA_HEIGHT_M else None
        camera = replace(self.camera, gravity=(x, y, z), height_above_ground=height)
        return replace(self, camera=camera)
