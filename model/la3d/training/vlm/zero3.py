"""DeepSpeed's ZeRO-3, which shards every parameter across the ranks."""

from contextlib import AbstractContextManager
from typing import Any

from la3d.models.vlm.network import Vlm
from la3d.training.vlm.loss import VlmLoss


def create_config(vlm: Vlm) -> dict[str, Any]:
    """Return DeepSpeed's configuration for `vlm`. The Trainer resolves each `auto`."""
    # Norms and biases are too small to benefit from sharding.
    max_unsharded_size = 10 * vlm.added.embeddings.shape[1]
    return {
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": True,
            "stage3_param_persistence_threshold": max_unsharded_size,
        },
        "bf16": {"enabled": "auto"},
        "gradient_clipping": "auto",
        "gradient_accumulation_steps": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "train_batch_size": "auto",
    }


def register_output_head(loss: VlmLoss) -> None:
    """Have ZeRO-3 gather the head's weight, which `loss` reads without calling the head."""
    from deepspeed import zero

    zero.register_external_parameter(loss, loss.vlm.hf_model.get_output_embeddings().weight)


def gather_parameters(loss: VlmLoss) -> AbstractContextManager[Any]:
    """Return a context in which the parameters of `loss` are unsharded. All ranks must enter it."""
    from deepspeed import zero

    return zero.GatheredParameters(list(loss.parameters()), modifier_rank=0)
