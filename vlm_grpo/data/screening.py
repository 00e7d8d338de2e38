"""Finding the rows that cannot be used, then stopping at them or dropping them."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from tqdm import tqdm

from vlm_grpo.data.examples import Examples
from vlm_grpo.data.layouts.chat import parts_of
from vlm_grpo.data.layouts.refs import find_file, locate
from vlm_grpo.data.prompts import PromptStyle
from vlm_grpo.data.rows import ORIGIN, SHOWN, Faults, list_faults
from vlm_grpo.data.store.cache import FAULT, FEATURES, OPTIONAL_FEATURES, cache_entry
from vlm_grpo.errors import DataError
from vlm_grpo.records import Example
from vlm_grpo.terminal import tell

if TYPE_CHECKING:
    from vlm_grpo.distributed.ranks import Ranks

Seen = TypeVar("Seen")

THREADS = min(8, os.cpu_count() or 1)  # Pillow decodes without the GIL


def stored_faults(rows: Dataset) -> Faults:
    """What was wrong with rows when they were read."""
    faulty = pc.indices_nonzero(rows.data[FAULT].is_valid()).to_pylist()
    return {index: f"{rows.data[ORIGIN][index]}: {rows.data[FAULT][index]}" for index in faulty}


def missing_files(rows: Dataset) -> Faults:
    """Looked for at every start, since media files come and go while the data file stays the same."""
    missing: dict[int, list[str]] = {}
    for index, path, kind in media_paths(rows):
        try:
            if len(missing.get(index, ())) < SHOWN:  # a row may list thousands of frames
                locate(path, kind)
        except DataError as error:
            missing.setdefault(index, []).append(str(error))
    return {index: f"{rows.data[ORIGIN][index]}: {' Also, '.join(faults)}" for index, faults in missing.items()}


def undecodable_rows(rows: Dataset, known: Faults) -> Faults:
    """One rank decodes and the others read its verdict, which holds until a media file changes."""
    files = hashlib.sha256()
    for _, path, _ in media_paths(rows):
        stat = os.stat(found) if (found := find_file(path)) else None
        files.update(repr(stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())

    def decode(folder: Path) -> None:
        results = decode_rows(Examples(rows), sorted(set(range(len(rows))) - set(known)), "Checking images", decodable)
        faults = [(index, str(result)) for index, result in results if isinstance(result, DataError)]
        (folder / "faults.json").write_text(json.dumps(faults))

    return dict(json.loads((cache_entry((rows.cache_files, files.hexdigest()), decode) / "faults.json").read_text()))


def media_paths(rows: Dataset) -> Iterator[tuple[int, str, str]]:
    """Each image, frame and video that is a file: its row, its path and its kind. No embedded one is touched."""
    features, kinds = {**FEATURES, **OPTIONAL_FEATURES}, {"images": "image", "tool_images": "image", "videos": "video"}
    for name in (name for name in kinds if rows.features.get(name) == features[name]):
        start = 0
        for chunk in rows.data[name].chunks:
            refs, owners = chunk.flatten(), pc.add(pc.list_parent_indices(chunk), start)
            yield from _paths(refs, owners, kinds[name])
            if name == "videos":
                frames = refs.field("frames")
                yield from _paths(frames.flatten(), owners.take(pc.list_parent_indices(frames)), "image")
            start += len(chunk)


def _paths(refs: pa.StructArray, owners: pa.Array, kind: str) -> Iterator[tuple[int, str, str]]:
    is_file = pc.and_(refs.field("bytes").is_null(), refs.field("path").is_valid())
    return zip(owners.filter(is_file).to_pylist(), refs.field("path").filter(is_file).to_pylist(), repeat(kind))


def decode_rows(
    examples: Examples, indices: Iterable[int], label: str, look: Callable[[Example], Seen]
) -> Iterator[tuple[int, Seen | DataError]]:
    """What `look` makes of each row, or the row's fault, in order. `look` runs in threads, a few rows ahead."""

    def read(index: int) -> tuple[int, Seen | DataError]:
        try:
            return index, look(examples[index])
        except DataError as error:
            return index, DataError(str(error))  # without the traceback, which holds the pixels

    ahead: deque[Future[tuple[int, Seen | DataError]]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for index in tqdm(indices, label, unit=" rows", delay=2, disable=not is_main_process()):
            ahead.append(pool.submit(read, index))
            if len(ahead) > THREADS:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def decodable(example: Example) -> Example:
    """The row, once each of its images and sampled frames has been decoded and dropped again."""
    for image in example.images:
        image.load()
    for video in example.videos:
        video.sample(size=(16, 16))
    for part in parts_of(example.episode, "image"):
        part["image"].load()
    return example


def drop_bad_rows(
    dataset: Any, check: Callable[[Example], object], style: PromptStyle | None = None, ranks: "Ranks | None" = None
) -> Any:
    """Drop and list the rows that do not decode or for which `check` raises DataError.

    Given `ranks`, every rank must call it, and each looks at its share of the rows.
    """
    indices = range(ranks.rank, len(dataset), ranks.size) if ranks else range(len(dataset))
    faults = []
    for index, result in decode_rows(Examples(dataset, style), indices, "Checking rows", decodable):
        if isinstance(result, DataError):
            faults.append((index, str(result)))
            continue
        try:
            check(result)
        except DataError as error:
            faults.append((index, str(error) if result.origin in str(error) else f"{result.origin}: {error}"))
    return drop_rows(dataset, dict(ranks.concat(faults) if ranks else faults))


def drop_rows(dataset: Any, faults: Faults) -> Any:
    if not faults:
        return dataset
    if len(faults) == len(dataset):
        raise DataError(f"None of the {len(dataset):,} rows can be used:\n{list_faults(faults, SHOWN)}")
    if is_main_process():
        tell(f"Dropped {len(faults):,} of {len(dataset):,} rows:\n{list_faults(faults)}")
    kept = [index for index in range(len(dataset)) if index not in faults]
    # In memory, or ranks would race to write one index file.
    return dataset.select(kept, keep_in_memory=True) if isinstance(dataset, Dataset) else [dataset[i] for i in kept]


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
