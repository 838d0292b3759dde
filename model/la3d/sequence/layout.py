"""The layout of a Chain-of-Sight sequence, and the indices of an object's 13 numbers."""

from dataclasses import dataclass

FIELD_COUNT = 13
BOX_2D = slice(0, 4)
CENTER = slice(4, 7)
DIMENSIONS = slice(7, 10)
ROTATION = slice(10, 13)
DEPTH = CENTER.stop - 1
YAW = ROTATION.start

LAYOUT_CHOICES = {
    "format": ("compact", "paper"),
    "rotation": ("full", "yaw"),
    "order": ("near_to_far", "left_to_right", "random"),
    "chain": ("2d_3d", "3d_2d", "3d"),
    "parts": ("center_size_rotation", "center_rotation_size", "rotation_size_center"),
    "serialization": ("interleaved", "clustered"),
}


@dataclass(kw_only=True)
class Layout:
    """Sequence settings; LAYOUT_CHOICES lists their values, and any other raises ValueError.

    The last four default to the paper's design, and their other values are its ablations.
    """

    format: str = "compact"
    rotation: str = "full"
    """`yaw` is for a level camera among upright objects."""
    order: str = "near_to_far"
    """The order of the objects."""
    chain: str = "2d_3d"
    """Which of an object's boxes the sequence contains, and in which order."""
    parts: str = "center_size_rotation"
    """The order within a 3D box."""
    serialization: str = "interleaved"
    """`clustered` puts every 2D box before any 3D box."""

    def __post_init__(self) -> None:
        for name, choices in LAYOUT_CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if self.serialization == "clustered" and self.chain != "2d_3d":
            raise ValueError(f"serialization=clustered needs chain=2d_3d, not {self.chain!r}")

    @property
    def is_yaw_only(self) -> bool:
        """Whether the sequence omits pitch and roll."""
        return self.rotation == "yaw"

    @property
    def fields_2d(self) -> list[int]:
        """The field indices of the 2D box."""
        return list(range(FIELD_COUNT)[BOX_2D])

    @property
    def fields_3d(self) -> list[int]:
        """The field indices of the 3D box, in sequence order."""
        rotation = slice(YAW, YAW + 1) if self.is_yaw_only else ROTATION
        slices = {"center": CENTER, "size": DIMENSIONS, "rotation": rotation}
        indices = range(FIELD_COUNT)
        return [index for part in self.parts.split("_") for index in indices[slices[part]]]
