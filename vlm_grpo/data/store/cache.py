"""Canonical rows as memory-mapped Arrow files, built once by whichever rank comes first."""

import hashlib
import json
import pickle
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset, Features, Image, Json, List, Value
from filelock import FileLock
from tqdm import tqdm

from vlm_grpo.atomic import written_whole
from vlm_grpo.data.reading import Reading
from vlm_grpo.data.rows import OPTIONAL, ORIGIN, batches
from vlm_grpo.errors import DataError

READER_VERSION = 12  # raise it whenever the same file would give other rows, faults or notes
FAULT = "_fault"
FEATURES = Features(
    images=List(Image(decode=False)),
    problem=Value("string"),
    solution=Value("string"),
    worked_answer=Value("string"),
    history=List({"role": Value("string"), "content": Value("string")}),
    prompt=Json(),
)
VIDEO = {"bytes": Value("binary"), "path": Value("string"), "frames": FEATURES["images"], "fps": Value("float64")}
OPTIONAL_FEATURES = Features(videos=List(VIDEO), tool_turns=Json(), tool_images=FEATURES["images"])
SCHEMA = Features({**FEATURES, **OPTIONAL_FEATURES, ORIGIN: Value("string"), FAULT: Value("string")}).arrow_schema
BATCH_ROWS = 4096
JSON = pa.json_()
Types = dict[str, pa.DataType]


def cached_rows(reading: Reading) -> Dataset:
    """Every row, faulty ones too, with the column `FAULT`."""
    try:
        states = [shard.state() for shard in reading.shards]
    except OSError as error:
        raise DataError(f"The data cannot be read ({error}). Check the file and its permissions.") from error
    folder = cache_entry((states, reading.settings), partial(_write, reading))
    rows, *extras = (Dataset.from_file(str(file)) for file in sorted(folder.glob("*.arrow"), reverse=True))
    # Data without videos or tool calls gets no columns for them. Where it has any, they replace a file's empty ones.
    rows = rows.remove_columns([name for name in OPTIONAL if rows.data[name].null_count == len(rows)])
    extras = [each.remove_columns(sorted(set(each.column_names) & set(rows.column_names))) for each in extras]
    return datasets.concatenate_datasets([rows, *extras], axis=1) if extras and extras[0].column_names else rows


def cached_notes(rows: Dataset) -> dict[str, Any]:
    """`Reading.notes`, for rows from `cached_rows`."""
    return json.loads(Path(rows.cache_files[0]["filename"]).with_name("notes.json").read_text())


def cache_entry(key: object, fill: Callable[[Path], object]) -> Path:
    """The folder for `key`, which `fill` makes if it is not there yet. It appears whole or not at all."""
    root = Path(datasets.config.HF_DATASETS_CACHE, "vlm_grpo")
    folder = root / hashlib.sha256(ascii((READER_VERSION, key)).encode()).hexdigest()[:32]
    if folder.exists():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                for stale in root.glob(f".{folder.name}.partial-*"):  # left by a process that was killed
                    shutil.rmtree(stale, ignore_errors=True)
                with written_whole(folder) as scratch:
                    scratch.mkdir()
                    fill(scratch)
    except OSError as error:
        raise DataError(f"Cannot write the cache {root} ({error}). Free space, or set HF_DATASETS_CACHE.") from error
    return folder


def _write(reading: Reading, folder: Path) -> None:
    """Extra columns wait in a spool until their types are known; the images are written once."""
    rows = tqdm(reading, "Reading rows", unit=" rows", delay=2, leave=False)
    types: Types = {}
    with tempfile.TemporaryFile(dir=folder) as spool:
        with pa.OSFile(str(folder / "rows.arrow"), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
            for batch in batches(rows, lambda read: read.size, BATCH_ROWS):
                stored = [read.row.stored() | {ORIGIN: read.origin, FAULT: read.fault} for read in batch]
                writer.write_table(pa.Table.from_pylist(stored, SCHEMA))
                extras = [read.row.extras for read in batch]
                types = widened(types, extras)
                pickle.dump(extras, spool)
        spool.seek(0)
        if schema := extra_table([], types).schema:
            with pa.OSFile(str(folder / "extras.arrow"), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
                while spool.peek(1):
                    writer.write_table(extra_table(pickle.load(spool), types))
    (folder / "notes.json").write_text(json.dumps(reading.notes))


def widened(types: Types, rows: list[dict[str, Any]]) -> Types:
    """An extra column has the one type that fits all its values, and is JSON where none does."""
    names = dict.fromkeys(name for row in rows for name in row if types.get(name) != JSON)
    return types | {name: _widen(types.get(name, pa.null()), [row.get(name) for row in rows]) for name in names}


def _widen(known: pa.DataType, values: list[Any]) -> pa.DataType:
    try:
        schemas = [pa.schema({"cell": kind}) for kind in (known, pa.array(values).type)]
        unified = pa.unify_schemas(schemas, promote_options="permissive")
        Features.from_arrow_schema(unified)
    except (pa.ArrowException, OverflowError, TypeError, ValueError, RecursionError):
        return JSON
    return unified.types[0]


def extra_table(rows: list[dict[str, Any]], types: Types) -> pa.Table:
    columns = {}
    for name, kind in types.items():
        kind = JSON if "struct<>" in str(kind) else kind  # Parquet cannot store a struct with no fields
        values = [row.get(name) for row in rows]
        columns[name] = pa.array(map(_as_json, values) if kind == JSON else values, kind)
    return pa.table(columns)


def _as_json(value: object) -> str | None:
    """`datasets` reads no integer beyond 64 bits, so one stays text."""
    fitted = json.loads(json.dumps(value, default=str), parse_int=lambda it: int(it) if abs(int(it)) < 2**63 else it)
    return None if value is None else json.dumps(fitted)
