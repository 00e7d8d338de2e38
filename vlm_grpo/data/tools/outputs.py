"""Outputs that appear whole or not at all, and never take the place of an input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlm_grpo.atomic import is_empty_folder, written_whole
from vlm_grpo.errors import DataError


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path) and not is_empty_folder(path):
        raise DataError(f"{path} already exists, and nothing is overwritten. Choose another output, or delete it.")


@contextmanager
def new_output(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path at which to make a file or a folder. It becomes `path` if the block ends well."""
    path = Path(os.path.abspath(path))
    refuse_existing(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(path) as scratch:
            yield scratch
            refuse_existing(path)
    except OSError as error:
        raise DataError(f"{path} cannot be written ({error}). Free space, or choose another output.") from error
