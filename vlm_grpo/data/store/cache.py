"""Canonical rows as memory-mapped Arrow files, built once by whichever rank comes first."""

import hashlib
import json
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset, Features, Image, Json, List, Value
from filelock import FileLock
from tqdm import tqdm

from vlm_grpo.atomic import written_whole
from vlm_grpo.data.reading import Reading, ReadRow
from vlm_grpo.data.rows import OPTIONAL, ORIGIN
from vlm_grpo.data.store.extras import ExtraTypes, extra_table
from vlm_grpo.errors import DataError

READER_VERSION = 11  # raise it whenever the same file would give other rows, faults or notes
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
BATCH_BYTES = 8 * 2**20


def cached_rows(reading: Reading) -> Dataset:
    """Every row, faulty ones too, with the column `FAULT`."""
    try:
        states = [shard.state() for shard in reading.shards]
    except OSError as error:
        raise DataError(f"The data cannot be read ({error}). Check the file and its permissions.") from error
    with cache_entry((states, reading.settings)) as (folder, scratch):
        if scratch:
            _write(tqdm(reading, "Reading rows", unit=" rows", delay=2, leave=False), scratch)
            (scratch / "notes.json").write_text(json.dumps(reading.notes))
    parts = [Dataset.from_file(str(file)) for file in sorted(folder.glob("*.arrow"), reverse=True)]
    # Data without videos or tool calls gets no columns for them. Where it has any, they replace a file's empty ones.
    unused = [name for name in OPTIONAL if parts[0].data[name].null_count == len(parts[0])]
    replaced = [name for name in OPTIONAL if name not in unused]
    parts = [_without(parts[0], unused), *(_without(part, replaced) for part in parts[1:])]
    parts = [part for part in parts if part.column_names]
    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts, axis=1)


def _without(rows: Dataset, names: list[str]) -> Dataset:
    present = [name for name in names if name in rows.column_names]
    return rows.remove_columns(present) if present else rows


def cached_notes(rows: Dataset) -> dict[str, Any]:
    """`Reading.notes`, for rows from `cached_rows`."""
    return json.loads(Path(rows.cache_files[0]["filename"]).with_name("notes.json").read_text())


@contextmanager
def cache_entry(key: object) -> Iterator[tuple[Path, Path | None]]:
    """The folder for `key`, and a scratch folder to fill if it is not there yet. It appears whole or not at all."""
    root = Path(datasets.config.HF_DATASETS_CACHE, "vlm_grpo")
    folder = root / hashlib.sha256(ascii((READER_VERSION, key)).encode()).hexdigest()[:32]
    if folder.exists():
        yield folder, None
        return
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if folder.exists():
                yield folder, None
                return
            for stale in root.glob(f".{folder.name}.partial-*"):  # left by a process that was killed
                shutil.rmtree(stale, ignore_errors=True)
            with written_whole(folder) as scratch:
                scratch.mkdir()
                yield folder, scratch
    except OSError as error:
        raise DataError(
            f"The cache {root} cannot be written ({error}). Free space, or set HF_DATASETS_CACHE."
        ) from error


def _write(rows: Iterable[ReadRow], folder: Path) -> None:
    """Extra columns wait in a spool until their types are known; the images are written once."""
    types, batches = ExtraTypes(), 0
    with tempfile.TemporaryFile(dir=folder) as spool:
        with pa.OSFile(str(folder / "rows.arrow"), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
            for batch in _batches(rows):
                stored = [read.row.stored() | {ORIGIN: read.origin, FAULT: read.fault} for read in batch]
                writer.write_table(pa.Table.from_pylist(stored, SCHEMA))
                extras = [read.row.extras for read in batch]
                types.observe(extras)
                pickle.dump(extras, spool)
                batches += 1
        if not (schema := types.schema()):
            return
        spool.seek(0)
        with pa.OSFile(str(folder / "extras.arrow"), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for _ in range(batches):
                writer.write_table(extra_table(pickle.load(spool), schema))


def _batches(rows: Iterable[ReadRow]) -> Iterator[list[ReadRow]]:
    batch, size = [], 0
    for read in rows:
        batch.append(read)
        size += read.size
        if len(batch) == BATCH_ROWS or size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
