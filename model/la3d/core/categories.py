"""The category table. The table's sizes are model-labelled estimates."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

BACKGROUND_NAMES = (
    "wall", "floor", "ceiling", "room", "sky", "road", "pavement", "building", "grass", "water",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Category:
    """One row of `categories.csv`."""

    name: str
    synonyms: tuple[str, ...]
    parent: str
    """The name of the parent category, or empty."""
    detector_classes: tuple[str, ...]
    """The DETR classes that detect it. `a+b` is a box of each, one on the other."""
    dimensions: tuple[float, float, float]
    """Typical width, height and front-to-back length, in metres."""
    footprint_log_std: float
    """Standard deviation of log width and log length."""
    height_log_std: float
    symmetry: str
    """`none`, `half` (symmetric under 180 degrees of yaw) or `round`."""
    placement: str
    """`floor`, `wall` (backed against one), `hung`, `top` (on furniture) or `road`."""
    settings: tuple[str, ...]
    """The types of generated scene in which it appears."""
    frequency: float
    """Its relative sampling weight in those scenes."""
    model_pattern: str
    """A pattern for the names of the 3D models that can represent it."""

    @property
    def names(self) -> tuple[str, ...]:
        """Its name and its synonyms."""
        return (self.name, *self.synonyms)

    @property
    def lineage(self) -> tuple[str, ...]:
        """Its name, and then each ancestor's."""
        return (self.name, *(load_categories()[self.parent].lineage if self.parent else ()))


def _split_cell(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, cell.split("|")))


@cache
def load_categories() -> dict[str, Category]:
    """Return every category, keyed by name."""
    lines = files("la3d.core").joinpath("categories.csv").read_text("utf-8").splitlines()
    return {
        row["name"]: Category(
            name=row["name"],
            synonyms=_split_cell(row["synonyms"]),
            parent=row["kind_of"],
            detector_classes=_split_cell(row["detector"]),
            dimensions=(float(row["width"]), float(row["height"]), float(row["length"])),
            footprint_log_std=float(row["footprint_spread"]),
            height_log_std=float(row["height_spread"]),
            symmetry=row["symmetry"],
            placement=row["place"],
            settings=_split_cell(row["settings"]),
            frequency=float(row["frequency"]),
            model_pattern=row["models"],
        )
        for row in csv.DictReader(lines)
    }


@cache
def get_subcategories(category: str) -> list[str]:
    """Return the names of `category` and of all its descendants."""
    return [c.name for c in load_categories().values() if category in c.lineage]
