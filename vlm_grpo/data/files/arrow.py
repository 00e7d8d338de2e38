"""Parquet files and `datasets` tables, a few rows at a time."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, Features

from vlm_grpo.data.layouts.names import GOLD_NAMES, plain_name
from vlm_grpo.data.limits import MAX_ROW_BYTES, ROW_TOO_LARGE
from vlm_grpo.data.rows import BATCH_BYTES, RawRow
from vlm_grpo.errors import DataError

LAYOUT_KEY = b"vlm_grpo.layout"
LAYOUT_VERSION = 2  # 2 added the columns for videos and tool calls; a file without them is written as 1
BATCH_ROWS = 128


def read_parquet(path: Path, named: frozenset[str]) -> Iterator[RawRow]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        version = (file.schema_arrow.metadata or {}).get(LAYOUT_KEY, b"1").decode(errors="replace")
        if not version.isdecimal() or int(version) > LAYOUT_VERSION:
            raise DataError(f"it has layout version {version}, and vlm-grpo reads up to {LAYOUT_VERSION}. Upgrade it.")
        labels = {}
        with suppress(ValueError, TypeError, KeyError):  # a type that `datasets` lacks
            labels = _label_names(Features.from_arrow_schema(file.schema_arrow), named)
        for group in range(file.num_row_groups):
            stored = file.metadata.row_group(group)
            row_bytes = stored.total_byte_size // max(stored.num_rows, 1)
            if row_bytes > MAX_ROW_BYTES:
                raise DataError(f"a row of row group {group} {ROW_TOO_LARGE}")
            size = min(max(BATCH_BYTES // max(row_bytes, 1), 1), BATCH_ROWS)
            yield from _read_batches(file.iter_batches(size, row_groups=[group], use_threads=False), labels)


def read_dataset(source: Dataset | Path, named: frozenset[str]) -> Iterator[RawRow]:
    dataset = Dataset.from_file(str(source)) if isinstance(source, Path) else source
    size = min(max(BATCH_BYTES * len(dataset) // max(dataset.data.nbytes, 1), 1), BATCH_ROWS)
    return _read_batches(dataset.with_format("arrow").iter(size), _label_names(dataset.features, named))


def _label_names(features: dict[str, Any], named: frozenset[str]) -> dict[str, list[str]]:
    """A gold stored as a class number is its class's name."""
    return {
        column: feature.names
        for column, feature in features.items()
        if isinstance(feature, ClassLabel) and plain_name(column) in GOLD_NAMES | named
    }


def _read_batches(batches: Iterable[pa.RecordBatch | pa.Table], labels: dict[str, list[str]]) -> Iterator[RawRow]:
    for batch in batches:
        columns = {name: _to_python(batch[name]) for name in batch.schema.names}
        for name, classes in labels.items():
            columns[name] = [dict(enumerate(classes)).get(label) for label in columns[name]]
        for cells in zip(*columns.values(), strict=True):
            yield RawRow(dict(zip(columns, cells, strict=True)))


def _to_python(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    if pa.types.is_float32(column.type):  # or the gold 0.1 would read 0.10000000149
        return [None if text is None else float(text) for text in column.cast(pa.string()).to_pylist()]
    values = column.to_pylist()
    return [_parse_json(value, column.type) for value in values] if "arrow.json" in str(column.type) else values


def _parse_json(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _parse_json(value[field.name], field.type) for field in kind}
    return [_parse_json(item, kind.value_type) for item in value] if isinstance(value, list) else value
