"""Downloads the hub models that the tests load, beyond those of `la3d fetch`."""

from huggingface_hub import snapshot_download

from la3d.models.edge.encoders.pretrained import FILES, SIGLIP
from la3d.models.loading import resolve_model_directory
from support.builders import SMOLVLM


def fetch_models() -> None:
    resolve_model_directory(SMOLVLM)
    # The VLM tests load SigLIP's main branch, whereas `edge` pins a revision.
    snapshot_download(SIGLIP[0], allow_patterns=list(FILES))


if __name__ == "__main__":
    fetch_models()
