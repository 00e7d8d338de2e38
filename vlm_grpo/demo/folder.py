"""The demo's output folder, which may hold an earlier demo or the user's own files."""

import itertools
import os
from pathlib import Path

from vlm_grpo.checkpoints.lock import held
from vlm_grpo.errors import ConfigError

DATA, MODEL, RESULT = "shapes", "model", "demo.json"
OUTPUTS = (RESULT, MODEL, "run.jsonl", "run_samples", "report.html", DATA)  # DATA last: it marks the others as ours
MARK = ".demo"


def make_room(folder: Path) -> Path | None:
    """Move an earlier demo's outputs, finished or not, into a new subfolder, and return that if there were any."""
    taken = [name for name in OUTPUTS if os.path.lexists(folder / name)]
    if taken and not (folder / DATA / MARK).exists():
        raise ConfigError(
            f"{folder / taken[0]} is in the way, and no demo wrote it. Give --output_dir a new or an empty folder."
        )
    earlier = None
    try:
        if taken:
            names = (folder / f"earlier-{number}" for number in itertools.count(1))
            earlier = next(path for path in names if not os.path.lexists(path))
            with held(folder):  # a demo that is still training must keep its files
                earlier.mkdir()
                for name in taken:
                    (folder / name).rename(earlier / name)
        (folder / DATA).mkdir(parents=True)
        (folder / DATA / MARK).touch()
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder} ({error.strerror}). Choose another --output_dir.") from error
    return earlier
