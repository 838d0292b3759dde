"""Saves and loads `edge` checkpoints: directories with `la3d.json` and `model.safetensors`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import load_file
from safetensors.torch import save as serialize_tensors
from torch import Tensor, nn

from la3d.models import checkpoint_io
from la3d.models.edge.grounding.patch_box_head import PatchBoxHead
from la3d.models.edge.lifting.network import EdgeConfig, EdgeNetwork
from la3d.sequence.layout import Layout

SHIPPED_DIRECTORY = Path(__file__).parent / "weights"
WEIGHTS_FILE_NAME = "model.safetensors"
NAME_EMBEDDINGS_KEY = "network.expectations.names"
FLOAT32_KEY = "network.expectations.weights"  # in float16 their sums would lose all precision


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The trained parts of `edge`."""

    network: EdgeNetwork
    patch_box_head: PatchBoxHead
    names: list[str]
    """The names to which the network's size prior was fitted."""
    layout: Layout

    @property
    def modules(self) -> nn.Module:
        """Both modules, under the prefixes of their tensor names."""
        return nn.ModuleDict({"network": self.network, "outliner": self.patch_box_head})

    @property
    def embeddings(self) -> dict[str, Tensor]:
        """The text embedding of each of `names`, which would take minutes to compute."""
        return dict(zip(self.names, self.network.expectations.names, strict=True))


def save_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    """Write `checkpoint` to an existing `directory`, mostly in float16."""
    tensors = {
        key: (tensor if key == FLOAT32_KEY else tensor.half()).contiguous()
        for key, tensor in checkpoint.modules.state_dict().items()
    }
    (directory / WEIGHTS_FILE_NAME).write_bytes(serialize_tensors(tensors))
    config = asdict(checkpoint.network.config)
    checkpoint_io.write_manifest(
        directory, "edge", checkpoint.layout, config=config, names=checkpoint.names
    )


def load_checkpoint(directory: Path, trainable: bool = False) -> Checkpoint:
    """Load the checkpoint in `directory`, frozen. `trainable` is as for `EdgeNetwork`.

    Raises:
        InputError: `directory` has no valid `edge` checkpoint.
    """
    manifest = checkpoint_io.read_manifest(directory)
    with checkpoint_io.catch_loading_errors(directory):
        if manifest["model"] != "edge":
            raise ValueError(f"its model type is {manifest['model']!r}, not 'edge'")
        names = manifest["names"]
        network = EdgeNetwork(EdgeConfig(**manifest["config"]), len(names), trainable)
        checkpoint = Checkpoint(network, PatchBoxHead(), names, checkpoint_io.get_layout(manifest))
        modules = checkpoint.modules.eval().requires_grad_(False)
        modules.load_state_dict(load_file(directory / WEIGHTS_FILE_NAME))
    return checkpoint


def load_shipped_embeddings() -> dict[str, Tensor]:
    """Return the shipped text embeddings by name. They are SigLIP's, so they suit any network."""
    embeddings = load_file(SHIPPED_DIRECTORY / WEIGHTS_FILE_NAME)[NAME_EMBEDDINGS_KEY]
    names = checkpoint_io.read_manifest(SHIPPED_DIRECTORY)["names"]
    return dict(zip(names, embeddings, strict=True))
