"""The command `la3d bag`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from la3d.cli.loading import create_detector_loader
from la3d.cli.options import (
    CroppedOption,
    DeviceOption,
    IntrinsicsOption,
    ModelOption,
    PrecisionOption,
    ThresholdOption,
)
from la3d.core.query import DEFAULT_THRESHOLD, Query
from la3d.utils.text import escape_control_characters


def detect_in_bag(
    source: Annotated[Path, Argument(exists=True, help="A bag: MCAP, SQLite or ROS 1.")],
    text: Annotated[list[str], Option(help="Comma-separated phrases.")],
    out: Annotated[Path, Option(help="The directory of the output bag, which must not exist.")],
    image: Annotated[str, Option(help="The image topic, if there are several.")] = "",
    camera_info: Annotated[
        str, Option(help="The CameraInfo topic, if it is not in the image topic's namespace.")
    ] = "",
    depth: Annotated[str, Option(help="A topic of aligned depth images.")] = "",
    image_state: Annotated[
        Literal["auto", "raw", "rectified"],
        Option(help="Whether the images are rectified. auto infers it from the topic name."),
    ] = "auto",
    intrinsics: IntrinsicsOption = None,
    frame_id: Annotated[
        str, Option(help="The optical frame, if it is not the one in the image headers.")
    ] = "",
    cropped: CroppedOption = False,
    stereo_frame: Annotated[
        Literal["auto", "shared", "own"],
        Option(help="Whether a stereo pair's second camera uses the first's frame id, or its own."),
    ] = "auto",
    every: Annotated[float, Option(min=0, help="Minimum seconds between processed images.")] = 0,
    storage: Annotated[
        Literal["mcap", "sqlite3"], Option(help="The storage format of the output bag.")
    ] = "mcap",
    threshold: ThresholdOption = DEFAULT_THRESHOLD,
    model: ModelOption = "edge",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Detect objects in a bag, and write them to a new bag. ROS is not required."""
    query = Query.from_text(",".join(text))
    from la3d.ros_conversions.camera_frame import CameraOptions
    from la3d.rosbag.processing import BagOptions, has_skipped_input, process_bag

    options = BagOptions(
        source=source,
        output_directory=out,
        query=query,
        image_topic=image,
        camera_info_topic=camera_info,
        depth_topic=depth,
        camera_options=CameraOptions(
            image_state=image_state, frame_id=frame_id, cropped=cropped, stereo_frame=stereo_frame
        ),
        intrinsics=intrinsics,
        period_s=every,
        threshold=threshold,
        use_mcap=storage == "mcap",
    )
    report = process_bag(options, create_detector_loader(model, device, precision, query))
    print(report.format_summary())
    print(escape_control_characters(f"Wrote {out}"))
    raise Exit(int(has_skipped_input(report)))
