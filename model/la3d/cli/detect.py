"""The commands `la3d detect`, `la3d demo` and `la3d fetch`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import la3d
from la3d.cli.loading import create_detector_loader
from la3d.cli.options import (
    CroppedOption,
    DeviceOption,
    FourFloats,
    IntrinsicsOption,
    JsonOption,
    ModelOption,
    PrecisionOption,
    ThresholdOption,
)
from la3d.cli.runner import print_error
from la3d.core.frame import Frame
from la3d.core.query import DEFAULT_THRESHOLD, BoxPrompt, Query
from la3d.errors import BadCameraError, InputError, InvalidQueryError
from la3d.geometry.camera import Camera
from la3d.io.calibration import read_calibration
from la3d.io.images import read_aligned_depth, read_image
from la3d.utils.text import escape_control_characters
from la3d.visualization.drawing import write_figure
from la3d.visualization.tables import format_detection_table

Pixel = tuple[float, float]


def _create_query(text: list[str], click: Pixel | None, box: FourFloats | None) -> Query:
    if click and (text or box):
        raise InvalidQueryError("--click cannot be combined with --text or --box")
    if click:
        return Query(clicks=[click])
    if box:
        return Query(boxes=[BoxPrompt(box, ", ".join(text))])
    if not text:
        raise InvalidQueryError("one of --text, --click and --box is required")
    return Query.from_text(",".join(text))


def _create_camera(
    intrinsics: FourFloats | None,
    calibration_path: Path | None,
    fov_deg: float | None,
    image_shape: tuple[int, ...],
) -> Camera:
    height, width = image_shape[:2]
    if intrinsics:
        fx, fy, cx, cy = intrinsics
        return Camera(fx=fx, fy=fy, cx=cx, cy=cy, width=width, height=height)
    if calibration_path:
        return read_calibration(calibration_path, width, height)
    assert fov_deg is not None
    return Camera.from_fov(fov_deg, width, height)


def _check_paths(
    image_paths: list[Path], depth_path: Path | None, figure_path: Path | None
) -> None:
    if len(image_paths) > 1 and (depth_path or figure_path):
        raise InputError(f"--depth and --draw require a single image, not {len(image_paths)}")
    input_paths = [path for path in (*image_paths, depth_path) if path and path.exists()]
    if figure_path and figure_path.exists() and any(map(figure_path.samefile, input_paths)):
        raise InputError(f"--draw would overwrite the input {figure_path}")


def _report_skipped_image(path: Path, error: Exception, as_json: bool) -> None:
    cause = error.strerror if isinstance(error, OSError) and error.filename == str(path) else error
    message = str(cause) if str(cause).startswith(str(path)) else f"{path}: {cause}"
    print_error(message)
    if as_json:
        # An object, since `[]` or `null` could be mistaken for an image without detections.
        print(json.dumps({"image": str(path), "error": message}))


def detect_objects(
    images: Annotated[list[Path], Argument(readable=False, metavar="IMAGE...")],
    intrinsics: IntrinsicsOption = None,
    camera: Annotated[
        Path | None, Option(help="A ROS, OpenCV, Kalibr, EuRoC or KITTI calibration file.")
    ] = None,
    fov: Annotated[float | None, Option(help="The horizontal field of view, in degrees.")] = None,
    cropped: CroppedOption = False,
    text: Annotated[
        list[str] | None, Option(help="Comma-separated phrases, or the category name for --box.")
    ] = None,
    click: Annotated[Pixel | None, Option(metavar="U V", help="A pixel on the object.")] = None,
    box: Annotated[
        FourFloats | None, Option(metavar="X1 Y1 X2 Y2", help="A 2D box in pixels to lift to 3D.")
    ] = None,
    depth: Annotated[
        Path | None, Option(help="An aligned depth image: a 16-bit PNG in millimeters.")
    ] = None,
    draw: Annotated[Path | None, Option(help="Write an annotated image to this path.")] = None,
    as_json: JsonOption = False,
    threshold: ThresholdOption = DEFAULT_THRESHOLD,
    model: ModelOption = "edge",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Detect objects in image files, and list them nearest first."""
    query = _create_query(text or [], click, box)
    _check_paths(images, depth, draw)
    if sum(option is not None for option in (intrinsics, camera, fov)) != 1:
        raise BadCameraError("exactly one of --intrinsics, --camera and --fov is required")
    get_detector = create_detector_loader(model, device, precision, query)
    processed_count = 0
    for path in images:
        try:
            image = read_image(path)
            depth_m = read_aligned_depth(depth, path) if depth else None
            calibration = _create_camera(intrinsics, camera, fov, image.shape)
            calibration = replace(calibration, cropped=cropped or calibration.cropped)
            # Validate the input before the model loads, which is slow.
            Frame.from_image(image, calibration, depth_m).undistort_query(query)
        except (InputError, OSError) as error:
            _report_skipped_image(path, error, as_json)
            continue
        detector = get_detector()  # outside the `try`: an error in loading the model ends the run
        try:
            detections = detector.detect(
                image, calibration, query, depth=depth_m, threshold=threshold
            )
        except (InputError, FloatingPointError) as error:
            _report_skipped_image(path, error, as_json)
            continue
        if as_json:
            print(json.dumps([detection.to_json() for detection in detections]))
        else:
            interpretations = "; ".join(map(detector.interpret_phrase, query.phrases))
            title = f"{path}: {interpretations}" if interpretations else str(path)
            print(escape_control_characters(title), format_detection_table(detections), sep="\n")
        if draw:
            write_figure(draw, image, calibration, detections)
        processed_count += 1
    raise Exit(int(processed_count < len(images)))


def run_demo(
    draw: Annotated[Path, Option(help="Write the annotated image to this path.")] = Path(
        "demo.png"
    ),
    model: ModelOption = "edge",
    device: DeviceOption = "auto",
) -> None:
    """Detect objects in a sample image, and compare with their ground-truth depths."""
    from la3d.examples.demo_scene import DEMO_CLICK, DEMO_TEXT, load_demo_scene, report_results

    scene = load_demo_scene()
    detector = la3d.Detector.load(model, device)
    text_detections = detector.detect(scene.image, scene.camera, DEMO_TEXT)
    click_detections = detector.detect(scene.image, scene.camera, Query(clicks=[DEMO_CLICK]))
    report_results(scene, text_detections, click_detections, draw)


def fetch_model(
    model: ModelOption = "edge", device: DeviceOption = "auto", precision: PrecisionOption = "auto"
) -> None:
    """Download and prepare a model's files, so that it can load offline."""
    detector = la3d.Detector.load(model, device, precision)
    detector.warm_up()
    print(escape_control_characters(f"{model} is ready, on {detector.setup}"))
