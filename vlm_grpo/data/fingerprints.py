"""Telling that two rows are copies."""

import hashlib
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from vlm_grpo.records import Example

IMAGE_END = 4096  # bytes. A change anywhere in a compressed image also changes its size or its last bytes.
BINARY = (pa.BinaryScalar, pa.LargeBinaryScalar)


def fingerprint(example: Example) -> bytes:
    """Equal for the same question on the same pixels, whatever the files are called and however they are stored."""
    digest = hashlib.sha256(" ".join(example.problem.casefold().split()).encode())
    if isinstance(example.prompt, list):
        digest.update(ascii([turn for turn in example.prompt[:-1] if turn["role"] != "system"]).encode())
    for image in example.images:
        digest.update(repr(image.size).encode())
        digest.update(image.tobytes())
    for video in example.videos:
        digest.update(video.digest())
    return digest.digest()[:16]


def table_rows(table: pa.Table, binary: Callable[[memoryview], object] = memoryview) -> list[dict[str, Any]]:
    """Embedded images go to `binary` as views of the file on disk, so that only their ends need be read."""

    def viewed(cell: pa.Scalar) -> Any:
        if cell.is_valid and isinstance(cell, pa.StructScalar):
            return {name: viewed(field) for name, field in cell.items()}
        if cell.is_valid and isinstance(cell, pa.ListScalar):
            return list(map(viewed, cell.values))
        return binary(memoryview(cell.as_buffer())) if cell.is_valid and type(cell) in BINARY else cell.as_py()

    columns = [list(map(viewed, each)) if "binary" in str(each.type) else each.to_pylist() for each in table.columns]
    return [dict(zip(table.column_names, values, strict=True)) for values in zip(*columns, strict=True)]
