"""Keeping validation rows out of training. No pixel is decoded: pictures are told apart by their files' bytes."""

import hashlib
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from datasets import Dataset, Features
from PIL.Image import Image

from vlm_grpo.data.examples import IN_MEMORY
from vlm_grpo.data.fingerprints import IMAGE_END, table_rows
from vlm_grpo.data.layouts.chat import SPEAKERS, turn_texts, unmarked
from vlm_grpo.data.layouts.refs import find_file
from vlm_grpo.data.rows import ORIGIN, Row
from vlm_grpo.errors import ConfigError, DataError

Stored: TypeAlias = Dataset | list[dict[str, Any]]
UNCOMPRESSED = re.compile(rb"BM|II\*|MM\0\*|P[1-7]\s")  # BMP, TIFF and PNM: pictures with like margins have equal ends
ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class _Content:
    question: bytes
    pictures: tuple[bytes, ...]  # and clips
    solution: str | None
    whole: bytes = b""  # of every column, for a row with no picture


def held_out_rows(dataset: Stored, size: float, seed: int) -> list[int]:
    """About `size` rows, or that fraction. Rows that share a picture or clip, or a text question, stay together."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    if not (0 < size < 1 or (size >= 1 and float(size).is_integer())):
        raise ConfigError(f"--validation_size {size} is neither a count of rows nor a fraction between 0 and 1.")
    wanted = max(round(size * len(dataset)), 1) if size < 1 else int(size)
    contents = _contents(dataset)
    linked = DisjointSet(range(len(dataset)))
    first_row: dict[bytes, int] = {}
    for index, (content, question) in enumerate(zip(contents, _questions(contents), strict=True)):
        for key in content.pictures or [question]:
            linked.merge(index, first_row.setdefault(key, index))
    groups = sorted(linked.subsets(), key=min)
    random.Random(seed).shuffle(groups)
    most = max(2 * wanted, min(map(len, groups)))
    held_out: list[int] = []
    for group in groups:
        if len(held_out) < wanted and len(held_out) + len(group) <= most:
            held_out += group
    if len(held_out) == len(dataset) or len(held_out) < wanted / 2:
        raise ConfigError(
            f"Cannot hold out {wanted:,} of {len(dataset):,} rows and keep some to train on. Rows that share a picture "
            f"or are copies stay together, which makes {len(groups):,} group(s), of up to {max(map(len, groups)):,} "
            "rows. Lower --validation_size (0 for none), or give validation rows with --eval_dataset_name."
        )
    return sorted(held_out)


def leaked_rows(train: Stored, validation_sets: Mapping[str, Stored]) -> list[int]:
    """The training rows that ask a validation row's question of the same pictures."""
    trained = _contents(train) if validation_sets else []
    leaked: set[int] = set()
    for name, rows in validation_sets.items():
        contents = trained + _contents(rows)
        keys = [(question, each.pictures) for question, each in zip(_questions(contents), contents, strict=True)]
        shared = set(keys[: len(trained)]) & set(keys[len(trained) :])
        copies = sum(key in shared for key in keys[len(trained) :])
        if 2 * copies > len(rows):
            raise DataError(
                f"{copies:,} of the {len(rows):,} rows of the validation set{f' {name}' * bool(name)} are also "
                "training rows, so it would measure what the model has memorised. Give other rows, or drop the set: "
                "`train` holds rows out itself (--validation_size)."
            )
        leaked.update(index for index, key in enumerate(keys[: len(trained)]) if key in shared)
    return sorted(leaked)


def _questions(contents: Sequence[_Content]) -> list[bytes]:
    """Text that most rows have, or that has several answers, is only an instruction, as an environment's prompt is."""
    texts = [each for each in contents if not each.pictures]
    counts, solutions = Counter(each.question for each in texts), defaultdict(set)
    for each in texts:
        solutions[each.question].add(each.solution)
    instructions = {text for text, count in counts.items() if len(solutions[text]) > 1 or 2 * count > len(contents)}
    return [each.whole if not each.pictures and each.question in instructions else each.question for each in contents]


def _contents(dataset: Stored) -> list[_Content]:
    of_file = cache(_file_digest)

    def picture(ref: Any) -> bytes:
        if isinstance(ref, Image):  # its `tile` is empty once its pixels are in memory, where they may have changed
            is_file = getattr(ref, "tile", None) and getattr(ref, "filename", None)
            return of_file(ref.filename) if is_file else _digest(ref.tobytes())  # type: ignore[attr-defined]
        if frames := ref.get("frames"):
            return _digest(b"".join(picture(frames[at]) for at in (0, len(frames) // 2, -1)))
        return of_file(ref["path"]) if ref["bytes"] is None else _digest(_abridged(ref["bytes"]))

    def content(values: dict[str, Any]) -> _Content:
        row = Row()
        with suppress(DataError):  # it is reported where the row is used
            row = IN_MEMORY.read(values)
        if pictures := tuple(map(picture, row.images + row.videos)):
            return _Content(_digest(_question(row).encode()), pictures, row.solution)
        whole = _digest(ascii([item for item in values.items() if item[0] != ORIGIN]).encode())
        is_known = (row.problem or row.prompt) and not has_transform  # which may add a picture, from any column
        return _Content(_digest(_question(row).encode()) if is_known else whole, (), row.solution, whole)

    def read(start: int) -> list[_Content]:
        return list(map(content, _stored_rows(dataset, slice(start, start + ROWS_AT_A_TIME))))

    has_transform = isinstance(dataset, Dataset) and dataset.format["type"] == "custom"
    with ThreadPoolExecutor(8) as pool:  # image files may be on a slow network
        return [each for part in pool.map(read, range(0, len(dataset), ROWS_AT_A_TIME)) for each in part]


def _stored_rows(dataset: Stored, part: slice) -> list[dict[str, Any]]:
    """Before any transform, and with no image decoded."""
    if not isinstance(dataset, Dataset):
        return dataset[part]
    as_json = Features({name: feature for name, feature in dataset.features.items() if "Json(" in repr(feature)})
    rows = table_rows(dataset.with_format("arrow")[part], _abridged)
    return [row | as_json.decode_example({name: row[name] for name in as_json}) for row in rows]


def _question(row: Row) -> str:
    """With its options and earlier turns, whatever its case, its spacing and its system prompt."""
    text = " ".join([*turn_texts(row, *SPEAKERS), *map(str, row.extras.get("choices") or ())])
    return ascii(unmarked(text, True).casefold().split())


def _abridged(data: bytes | memoryview) -> bytes:
    """A compressed file's size and its two ends. Abridging those again changes nothing."""
    if len(data) <= 3 * IMAGE_END or UNCOMPRESSED.match(data):
        return bytes(data)
    return b"%b%d%b" % (bytes(data[:IMAGE_END]), len(data), bytes(data[-IMAGE_END:]))


def _file_digest(path: str) -> bytes:
    """Equal to the digest of the same file embedded in a row."""
    try:
        with open(find_file(str(path)) or path, "rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(IMAGE_END)
            if size <= 3 * IMAGE_END or UNCOMPRESSED.match(start):
                return _digest(start + file.read())
            file.seek(size - IMAGE_END)
            return _digest(b"%b%d%b" % (start, size, file.read()))
    except (OSError, ValueError):  # it is reported where the row is used
        return _digest(ascii(path).encode())


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
