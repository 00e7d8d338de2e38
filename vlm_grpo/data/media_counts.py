"""How many images and videos a data set's rows have, without opening any. An engine is sized by the most."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from vlm_grpo.data.files.arrow import read_dataset
from vlm_grpo.data.layouts.chat import as_turns, is_video_part
from vlm_grpo.data.layouts.refs import read_video_refs
from vlm_grpo.data.rows import is_canonical
from vlm_grpo.data.store.cache import OPTIONAL_FEATURES
from vlm_grpo.errors import DataError

UNKNOWN_IMAGES, UNKNOWN_VIDEOS = 16, 4  # for rows that cannot be counted beforehand
ListType = pa.ListType | pa.LargeListType


def most_images(*datasets: object, unknown: int = UNKNOWN_IMAGES) -> int:
    counts = [1]
    for rows in _each_set(datasets):
        if isinstance(rows, Dataset) and (names := {"images", "image"} & set(rows.column_names)):
            lists = [rows.data[name] for name in names if isinstance(rows.data[name].type, ListType)]
            counts += [pc.max(pc.list_value_length(column)).as_py() or 0 for column in lists]
        else:
            counts.append(unknown)
    return max(counts)


def most_videos(*datasets: object) -> int:
    return max((count for rows in _each_set(datasets) for count in _video_counts(rows)), default=0)


def first_of_each_kind(rows: object) -> list[int]:
    """The first row, and the first that has a video. In a check before a run, each stands for the rows like it."""
    return sorted({0, next((index for index, count in enumerate(_video_counts(rows)) if count), 0)})


def _each_set(datasets: tuple[object, ...]) -> list[Any]:
    return [each for it in datasets if it is not None for each in (it.values() if isinstance(it, Mapping) else [it])]


def _video_counts(rows: Any) -> Iterator[int]:
    """For each row in order. Of rows that are made on demand only the first is read, and stands for them all."""
    if isinstance(rows, list):
        yield from map(_count, rows)
    elif not isinstance(rows, Dataset) or rows.format["type"] == "custom":
        for row in islice(rows, 1):
            yield max(_count(row), UNKNOWN_VIDEOS) if _count(row) or {"video", "videos"} & set(row) else 0
    elif rows.features.get("videos") == OPTIONAL_FEATURES["videos"]:
        for batch in rows.select_columns(["videos"]).with_format("arrow").iter(256):
            yield from pc.list_value_length(batch["videos"]).fill_null(0).to_pylist()
    elif names := [field.name for field in rows.data.schema if _may_hold_videos(field, rows.column_names)]:
        yield from (_count(raw.values) for raw in read_dataset(rows.select_columns(names), frozenset()))


def _may_hold_videos(field: pa.Field, columns: list[str]) -> bool:
    if is_canonical(columns):
        return field.name == "videos" and isinstance(field.type, ListType)
    has_parts = "video" in str(field.type) or "json" in str(field.type)
    return field.name in ("video", "videos") or (field.name in ("prompt", "messages") and has_parts)


def _count(row: dict[str, Any]) -> int:
    turns = [turn for turn in as_turns(row.get("prompt") or row.get("messages")) or () if isinstance(turn, dict)]
    parts = [part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"]]
    placed = sum(map(is_video_part, parts))
    with suppress(DataError):  # it is reported when the row is read
        return max(placed, len(read_video_refs(row.get("videos") or row.get("video"))))
    return placed
