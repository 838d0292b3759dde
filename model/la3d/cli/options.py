"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from la3d.runtime.precision import PRECISION_HELP, Precision

FourFloats = tuple[float, float, float, float]

ModelOption = Annotated[
    str, Option(help="`edge`, or the directory or hub name of a checkpoint or a VLM.")
]
DeviceOption = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
PrecisionOption = Annotated[Precision, Option(help=f"{PRECISION_HELP}.")]
ThresholdOption = Annotated[
    float, Option(min=0, max=1, help="The minimum confidence of a text match.")
]
IntrinsicsOption = Annotated[
    FourFloats | None,
    Option(metavar="FX FY CX CY", help="Pinhole intrinsics in pixels, without distortion."),
]
CroppedOption = Annotated[
    bool, Option("--cropped", help="The images are crops: accept any principal point.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
AnnotationsArgument = Annotated[
    Path, Argument(help="Omni3D JSON, CSV, or a KITTI or nuScenes directory.")
]
ImageDirectoryOption = Annotated[
    Path | None,
    Option(
        exists=True,
        file_okay=False,
        help="The root of relative image paths, if it is not the format's default.",
    ),
]
CategoriesOption = Annotated[str, Option(help="all, base, novel, or comma-separated names.")]


def split_words(text: str) -> list[str]:
    """Split `text` at commas and whitespace into lowercase words."""
    return text.lower().replace(",", " ").split()
