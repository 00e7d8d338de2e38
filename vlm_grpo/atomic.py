"""Files and folders that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial-"


def is_empty_folder(path: Path) -> bool:
    """What a new disk holds does not count, and neither does the scratch folder of a write."""
    return path.is_dir() and all(PARTIAL in each.name or each.name == "lost+found" for each in path.iterdir())


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A scratch path at which to make a file or a folder. If the block ends well, it is renamed to `path`.

    A reader, or a crash, sees the old content or the new. An empty folder may be a mount point, which cannot be
    replaced, so it is filled: `config.json` comes last, and without that a model does not load.
    """
    is_filled = is_empty_folder(path)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}{PARTIAL}", dir=path if is_filled else path.parent) as folder:
        yield (scratch := Path(folder, path.name))
        if is_filled and scratch.is_dir():
            for entry in sorted(scratch.iterdir(), key=lambda entry: entry.name == "config.json"):
                os.replace(entry, path / entry.name)
        else:
            os.replace(scratch, path)
