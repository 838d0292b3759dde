"""The settings of a training run, read from YAML. The field names are the YAML keys."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from la3d.data.synthetic import DEFAULT_ASSET_DIRECTORY
from la3d.errors import InputError
from la3d.models.edge.lifting.network import EdgeConfig
from la3d.models.vlm.paper_model import Composition
from la3d.sequence.layout import Layout


def _check_positive(settings: object, *names: str) -> None:
    for name in names:
        if not (value := getattr(settings, name)) > 0:
            raise ValueError(f"{name} must be positive, not {value}")


def _check_non_negative(settings: object, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) < 0:
            raise ValueError(f"{name} cannot be negative, but is {value}")


def _check_below_one(settings: object, *names: str) -> None:
    for name in names:
        if not (value := getattr(settings, name)) < 1:
            raise ValueError(f"{name} must be below 1, not {value}")


@dataclass(kw_only=True)
class Optimizer:
    """The settings of AdamW and its learning rate schedule."""

    steps: int = 0
    """0 means one pass over a VLM's mixture, or `label_epochs` over `edge`'s labels."""
    learning_rate: float = 1e-5
    weight_decay: float = 0.05
    beta2: float = 0.999
    schedule: str = "cosine"
    """`cosine` or `linear`, decaying to zero."""
    warmup: float = 0.03
    """A fraction of `steps`."""
    save_every: int = 1000
    """Steps between the checkpoints that an interrupted run resumes from."""

    def __post_init__(self) -> None:
        _check_positive(self, "learning_rate", "save_every")
        _check_non_negative(self, "steps", "weight_decay", "warmup")
        _check_below_one(self, "warmup")
        if self.schedule not in ("cosine", "linear"):
            raise ValueError(f"schedule must be cosine or linear, not {self.schedule!r}")


@dataclass(kw_only=True)
class Recipe:
    """The settings that all recipes have."""

    kind: str
    """`edge` or `vlm`."""
    output: Path
    """The directory for the final checkpoint, and for `progress/` to resume from."""
    seed: int = 0
    optimizer: Optimizer = field(default_factory=Optimizer)


@dataclass(kw_only=True)
class EdgeData:
    """The training data of `edge`."""

    folder: Path = Path("runs/scenes")
    """The directory of the generated scenes and their features. Runs may share it."""
    assets: Path = DEFAULT_ASSET_DIRECTORY
    """The directory of the `.sh3f` libraries."""
    seed: int = 0
    """The random seed of the scenes."""
    scenes: int = 0
    """The number of rendered images."""
    layouts: int = 0
    """The number of unrendered scenes, which are much cheaper to generate."""
    layout_share: float = 0.2
    """The fraction of the training samples that come from `layouts`."""
    outline_share: float = 0.2
    """The fraction of the rendered images that the per-patch box head trains on."""
    labels: Path | None = None
    """Your own labelled images, in any format that `la3d data curate` reads."""
    label_share: float = 0.5
    """The fraction of the training samples that come from `labels`, if there are scenes too."""
    label_views: int = 6
    """Augmented views of each labelled image. Each has jittered 2D boxes; half are mirrored."""
    label_epochs: float = 16
    """Many more epochs overfit a small set and cause catastrophic forgetting."""
    objects: int = 128
    """The batch size in objects."""

    def __post_init__(self) -> None:
        _check_positive(self, "objects", "label_views", "label_share", "label_epochs")
        _check_positive(self, "outline_share")
        if not (self.scenes or self.labels):
            raise ValueError("there is nothing to train on: set data.labels or data.scenes")
        _check_non_negative(self, "scenes", "layouts", "layout_share")
        _check_below_one(self, "layout_share", "label_share")


@dataclass(kw_only=True)
class EdgeRecipe(Recipe):
    """A recipe with `kind: edge`."""

    start: str | None = None
    """`edge` or a checkpoint to fine-tune, whose configuration then replaces `model`."""
    model: EdgeConfig = field(default_factory=EdgeConfig)
    sequence: Layout = field(default_factory=Layout)
    outliner: Optimizer = field(default_factory=Optimizer)
    """For the per-patch box head. With 0 steps, it is copied from `start` or the shipped model."""
    data: EdgeData

    def __post_init__(self) -> None:
        if not (self.data.labels or self.optimizer.steps):
            raise ValueError("optimizer.steps must be positive if data.labels is not set")
        if (self.sequence.format, self.sequence.rotation) != ("compact", "full"):
            raise ValueError("`edge` needs sequence.format=compact and sequence.rotation=full")
        if self.outliner.steps and not self.data.scenes:
            raise ValueError("outliner.steps needs data.scenes to train on")
        if self.sequence.chain != "2d_3d":
            raise ValueError("`edge` lifts 2D boxes, so sequence.chain must be 2d_3d")


@dataclass(kw_only=True)
class VlmModelSettings:
    """The initial VLM, and which of its weights to train."""

    start: str | None = None
    """The directory or hub name of a la3d checkpoint or of any `transformers` VLM."""
    compose: Composition | None = None
    """Instead of `start`: the paper's model, from a vision encoder and a language model."""
    processor: dict[str, Any] = field(default_factory=dict)
    """Overrides for the processor of `start`, such as its resolution."""
    lora_rank: int = 0
    """0 trains every weight. Otherwise the decoder gets adapters and the encoder is frozen."""

    def __post_init__(self) -> None:
        if (self.start is None) == (self.compose is None):
            raise ValueError("set exactly one of model.start and model.compose")
        _check_non_negative(self, "lora_rank")
        if self.compose and self.processor:
            raise ValueError("model.processor applies only to model.start, not to model.compose")


@dataclass(kw_only=True)
class MixtureEntry:
    """One file of a VLM's training data."""

    file: Path
    """Conversations, as `la3d data` writes them."""
    epochs: float = 1
    """The number of times that each conversation occurs in one pass over the mixture."""

    def __post_init__(self) -> None:
        _check_positive(self, "epochs")


@dataclass(kw_only=True)
class VlmData:
    """The training data of a VLM."""

    mixture: list[MixtureEntry] = field(default_factory=list)
    toys: int = 0
    """The number of synthetic images of colored blocks to add, for smoke tests."""
    fraction: float = 1
    """The fraction of each file's conversations to use, for studies of data efficiency."""
    pack_tokens: int = 16384
    """The maximum length of the packed sequence in one device's forward pass."""
    step_tokens: int = 2**17
    """Gradients are accumulated until the packs of all devices hold at least this many tokens."""
    workers: int = 0
    """The number of image loading processes for each device."""

    def __post_init__(self) -> None:
        _check_positive(self, "pack_tokens", "step_tokens", "fraction")
        if not (self.mixture or self.toys > 0):
            raise ValueError("there is nothing to train on: set data.mixture")
        _check_non_negative(self, "workers")
        if self.fraction > 1:
            raise ValueError(f"fraction must be at most 1, not {self.fraction}")


@dataclass(kw_only=True)
class VlmRecipe(Recipe):
    """A recipe with `kind: vlm`."""

    model: VlmModelSettings
    sequence: Layout = field(default_factory=Layout)
    data: VlmData
    zero3: bool = False
    """Shard the model with DeepSpeed's ZeRO-3. Launch with torchrun."""
    gradient_checkpointing: bool = True


RECIPE_CLASSES = {"edge": EdgeRecipe, "vlm": VlmRecipe}


def read_recipe(path: Path, overrides: list[str]) -> EdgeRecipe | VlmRecipe:
    """Read the YAML file `path`, and apply `overrides` such as `optimizer.steps=100`.

    Raises:
        InputError: The file or an override is malformed, or a setting is unknown or invalid.
    """
    if malformed := [override for override in overrides if "=" not in override]:
        raise InputError(f"expected key=value, not {malformed[0]!r}")
    try:
        config: Any = OmegaConf.create(path.read_text("utf-8-sig"))
        config.merge_with_dotlist(overrides)
        if config.get("kind") not in RECIPE_CLASSES:
            raise ValueError(f"kind must be {' or '.join(RECIPE_CLASSES)}")
        schema = OmegaConf.structured(RECIPE_CLASSES[config.kind])
        recipe = OmegaConf.to_object(OmegaConf.merge(schema, config))
    except (OmegaConfBaseException, YAMLError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"{path}: {' '.join(str(error).split())}") from error
    assert isinstance(recipe, EdgeRecipe | VlmRecipe)
    return recipe
