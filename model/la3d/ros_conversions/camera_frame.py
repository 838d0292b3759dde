"""Converts a camera's synchronized messages to the pipeline's input."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from la3d.core.sensor_frame import SensorFrame
from la3d.errors import BadCameraError, BadImageError
from la3d.geometry.camera import Camera
from la3d.geometry.poses import Pose
from la3d.ros_conversions.camera_info import PosedCamera, parse_camera_info
from la3d.ros_conversions.geometry import Message, stamp_to_nanoseconds
from la3d.ros_conversions.images import message_to_depth, message_to_rgb
from la3d.ros_conversions.stereo import is_own_frame, is_stereo_partner

NeighborLookup = Callable[[str], Iterable[Pose]]
"""From a frame id to the poses, in that frame, of the other TF frames."""


@dataclass(frozen=True, kw_only=True)
class CameraOptions:
    """What the user states about a camera. Each field is the node's parameter of that name."""

    image_state: str = "auto"
    frame_id: str = ""
    cropped: bool = False
    stereo_frame: str = "auto"


def is_same_camera(info_frame: str, image_frame: str, frame_override: str) -> bool:
    """Whether a CameraInfo's frame id fits an image's. An empty one contradicts nothing."""
    info_frame = info_frame.lstrip("/")
    image_frame = image_frame.lstrip("/")
    return not image_frame or info_frame in ("", image_frame, frame_override.lstrip("/"))


def _resolve_camera(
    info: Message, image_frame: str, options: CameraOptions, lookup_neighbors: NeighborLookup
) -> PosedCamera:
    posed_camera = parse_camera_info(info, options.image_state, options.cropped)
    baseline = posed_camera.pose.position
    info_frame = info.header.frame_id
    has_own_frame = options.stereo_frame == "own"
    is_auto = options.stereo_frame == "auto"
    if not is_same_camera(info_frame, image_frame, options.frame_id):
        is_partner = is_stereo_partner(info_frame.lstrip("/"), image_frame.lstrip("/"))
        if not (baseline.any() and (has_own_frame or (is_auto and is_partner))):
            raise BadCameraError(
                f"the CameraInfo is in the frame {info_frame[:80]!r} and the image in "
                f"{image_frame[:80]!r}, so they are of different cameras; if they are of one, "
                "set `frame_id` to the CameraInfo's frame"
            )
        has_own_frame = True
    elif baseline.any() and is_auto:
        frame_id = options.frame_id or image_frame
        has_own_frame = is_own_frame(frame_id, baseline, lookup_neighbors(frame_id))
    return PosedCamera(posed_camera.camera) if has_own_frame else posed_camera


@dataclass(frozen=True, eq=False)
class CameraFrame:
    """A camera's synchronized messages, converted. The output frame is the header's."""

    header: Message
    sensor_frame: SensorFrame

    @classmethod
    def from_messages(
        cls,
        image: Message,
        calibration: Message | tuple[float, ...],
        options: CameraOptions,
        depth: Message | None = None,
        lookup_neighbors: NeighborLookup = lambda _: (),
    ) -> "CameraFrame":
        """Decode and cross-check the messages. This sets the frame id in `image`'s header.

        Args:
            image: An Image or a CompressedImage.
            calibration: A CameraInfo, or fx, fy, cx, cy in pixels.
            options: What the user states about the camera.
            depth: An Image that is aligned with `image`.
            lookup_neighbors: Called only for the second camera of a stereo pair.

        Raises:
            InputError: A message is invalid, or contradicts another.
        """
        pixels = message_to_rgb(image)
        header = image.header
        height, width = pixels.shape[:2]
        if isinstance(calibration, tuple):
            fx, fy, cx, cy = calibration
            camera = Camera(fx=fx, fy=fy, cx=cx, cy=cy, width=width, height=height)
            posed_camera = PosedCamera(replace(camera, cropped=options.cropped))
        else:
            posed_camera = _resolve_camera(calibration, header.frame_id, options, lookup_neighbors)
        frame_id = options.frame_id or header.frame_id
        depth_m = None
        if depth is not None:
            if depth.header.frame_id not in (header.frame_id, frame_id):
                raise BadCameraError(
                    f"the depth image is in the frame {depth.header.frame_id[:80]!r}, so it is not "
                    f"aligned with the image in {frame_id[:80]!r}; if it is, set `frame_id` to its "
                    "frame"
                )
            depth_m = message_to_depth(depth)
            if depth_m.shape != (height, width):
                raise BadImageError(
                    f"the depth image is {depth.width}x{depth.height}, "
                    f"but the image is {width}x{height}"
                )
        header.frame_id = frame_id
        sensor_frame = SensorFrame(
            image=pixels,
            camera=posed_camera.camera,
            depth=depth_m,
            stamp_s=stamp_to_nanoseconds(header.stamp) / 1e9,
            camera_pose=posed_camera.pose,
        )
        return cls(header, sensor_frame)
