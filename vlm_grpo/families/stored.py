"""A model's tensors as its files hold them, whatever Transformers makes of them."""

import hashlib
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

BASE_DIGEST = "base_digest.txt"  # in an adapter's folder: the `stored_digest` of the model that it was trained on
DIGESTED_VALUES = 256  # of each tensor


def stored_tensors(name_or_path: str, revision: str | None = None) -> dict[str, Tensor]:
    """Mapped, not read. Empty unless the model is a folder or is in the Hub's cache."""
    try:
        config = cached_file(name_or_path, "config.json", revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return {}
    files = Path(str(config)).parent.glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def stored_digest(name_or_path: str, revision: str | None = None) -> str | None:
    """The same however a run loads the model: in any dtype, quantised or sharded. None if it has no files."""
    tensors = sorted(stored_tensors(name_or_path, revision).items())
    values = (tensor.flatten()[:DIGESTED_VALUES].float().numpy().tobytes() for _, tensor in tensors)
    return hashlib.blake2b(b"".join(values), digest_size=8).hexdigest() if tensors else None
