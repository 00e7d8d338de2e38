"""Short digests of files, rows, weights and code. They are cheap, and do not depend on where anything is stored."""

import hashlib
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from PIL.Image import Image
from torch import Tensor

from vlm_grpo.data.fingerprints import IMAGE_END, table_rows
from vlm_grpo.data.layouts.golds import is_blank
from vlm_grpo.data.layouts.refs import find_file
from vlm_grpo.distributed.ranks import Ranks

DIGEST_BYTES = 8
SAMPLED_VALUES = 4096  # of each weight
ROWS_AT_A_TIME = 64


def digest(parts: Iterable[bytes | memoryview]) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=DIGEST_BYTES).hexdigest()


def file_digest(path: str | Path, end: int) -> str:
    """Of a file's size and of `end` bytes at each of its ends."""
    with open(path, "rb") as file:
        size, first = os.fstat(file.fileno()).st_size, file.read(end)
        file.seek(max(0, size - end))
        return digest([b"%d" % size, first, file.read()])


def row_digests(rows: object, ranks: Ranks) -> list[bytes] | None:
    """Each rank reads a share. None for rows that a user's code makes on demand, which may differ at every read."""
    if not isinstance(rows, Dataset | list):
        return None
    stored = rows.with_format("arrow") if isinstance(rows, Dataset) else None  # undecoded, and before any transform
    first, stop = (len(rows) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))

    def some(start: int) -> list[bytes]:
        part = slice(start, min(start + ROWS_AT_A_TIME, stop))
        return list(map(_row_digest, rows[part] if stored is None else table_rows(stored[part])))

    with ranks.together(), ThreadPoolExecutor(8) as pool:  # image files may be on a slow network
        own = [each for part in pool.map(some, range(first, stop, ROWS_AT_A_TIME)) for each in part]
    return ranks.concat(own)


def _row_digest(row: Mapping[str, Any]) -> bytes:
    """Columns that start with _ are bookkeeping, such as the name of the file that the row came from."""
    # Beside images, a `video` only says where they came from.
    has_images = not (is_blank(row.get("image")) and is_blank(row.get("images")))
    files = ("image", "images", "videos", *["video"] * (not has_images))
    content = {name: _content(value, name in files) for name, value in row.items() if name[:1] != "_"}
    filled = {name: value for name, value in content.items() if value is not None}
    return bytes.fromhex(digest([json.dumps(filled, sort_keys=True).encode()]))


def _content(value: Any, is_image: bool) -> Any:
    """A value as JSON can hold it, with a digest in the place of each image and video."""
    if isinstance(value, Mapping):
        if value.keys() == {"bytes", "path"}:
            return _content(value["bytes"] or value["path"], True)
        if value.keys() == {"bytes", "path", "frames", "fps"}:
            return [_content(value["frames"] or value["bytes"] or value["path"], True), value["fps"]]
        files = ("image", "video") if value.get("type") == "video" else ("image",)
        return {str(name): _content(item, name in files) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_content(item, is_image) for item in value]
    if isinstance(value, Image) and getattr(value, "filename", None):  # reading its pixels would keep them in memory
        value, is_image = value.filename, True  # type: ignore[attr-defined]
    if is_image and isinstance(value, str | Path) and (path := find_file(str(value))) and os.access(path, os.R_OK):
        return file_digest(path, IMAGE_END)
    if isinstance(value, Image | np.ndarray | np.generic):
        return digest([value.tobytes()])
    if isinstance(value, bytes | memoryview):
        return digest([b"%d" % len(value), value[:IMAGE_END], value[-IMAGE_END:]])
    if isinstance(value, str | int | float | None):
        return value
    return type(value).__name__ if " at 0x" in repr(value) or isinstance(value, set) else repr(value)


def values_digest(weights: Iterable[Tensor], ranks: int) -> str:
    """Of each weight's first values, as many as the first rank holds whether or not ZeRO-3 has sharded it yet."""

    def first_values(weight: Any) -> bytes:
        count = min(SAMPLED_VALUES, -(-getattr(weight, "ds_numel", weight.numel()) // ranks))
        values = getattr(weight, "ds_tensor", weight).data.flatten()[:count]
        return b"" if values.is_meta else values.cpu().view(torch.uint8).numpy().tobytes()

    return digest(map(first_values, weights))


def code_setting(name: str, kind: str = "reward") -> str:
    return f"the code digest of the {kind} {name}"


def code_digest(function: Any) -> str | None:
    """Of a user's own function or class. Ours change only with a release, and a reward model has no code."""
    function = inspect.unwrap(getattr(function, "func", function))
    written = function if inspect.isroutine(function) else type(function)
    if isinstance(function, torch.nn.Module) or str(written.__module__).startswith("vlm_grpo."):
        return None
    try:
        return digest([inspect.getsource(written).encode()])
    except (OSError, TypeError):
        return None
