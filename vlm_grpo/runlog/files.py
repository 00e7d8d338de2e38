"""The rules that every file of the run log follows: versioned, strict JSON, and replaced whole."""

import json
import math
import os
from pathlib import Path
from typing import Any

from vlm_grpo.errors import DataError

VERSION = 1


def check_version(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise DataError(f"{path} has no format version, so vlm-grpo did not write it. Give a run's output folder.")
    if version > VERSION:
        raise DataError(f"{path} has format version {version}, and this vlm-grpo reads up to {VERSION}. Upgrade it.")


def finite(number: Any) -> float | None:
    """JSON has no NaN or infinity, so they are stored as null."""
    return None if number is None or not math.isfinite(number) else float(number)


def encode(record: Any) -> bytes:
    # A lone surrogate, which a data set can hold, has no UTF-8 form.
    return json.dumps(record, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode(errors="replace")


def replace_file(path: Path, content: bytes) -> None:
    """A reader, or a crash, sees the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
