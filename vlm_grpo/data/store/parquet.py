"""The Parquet layout that the data tools write: canonical rows with their images and videos inside."""

import io
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features
from PIL import Image
from tqdm import tqdm

from vlm_grpo.atomic import is_empty_folder, written_whole
from vlm_grpo.data.files.arrow import LAYOUT_KEY, LAYOUT_VERSION
from vlm_grpo.data.images import decode_image, read_bytes, size_within, upright_size
from vlm_grpo.data.layouts.refs import find_file, read_video_refs
from vlm_grpo.data.limits import MAX_ROW_BYTES
from vlm_grpo.data.meanings import READ_AS
from vlm_grpo.data.media_counts import most_videos
from vlm_grpo.data.rows import ORIGIN, ImageRef, VideoRef, batches, blamed_on, is_canonical
from vlm_grpo.data.store.cache import FEATURES, OPTIONAL_FEATURES, extra_table, widened
from vlm_grpo.errors import DataError

STEP = 16  # rows whose images are held at once
GROUP_ROWS = 4096
MOST_VIDEO_BYTES = MAX_ROW_BYTES // 2  # of a row's video files, for them to be put inside
Embed = Callable[[ImageRef], ImageRef]

logger = logging.getLogger(__name__)


def write_parquet(
    dataset: Dataset,
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, Sequence[Any]] | None = None,
    max_pixels: int | None = None,
) -> None:
    """Write rows from `load_rows` to a new file. `columns` adds or replaces columns, with one value per row."""
    if not is_canonical(dataset.column_names):
        raise DataError("Only canonical rows can be written. Read the data with vlm_grpo.data.load_rows first.")
    columns = dict(columns or {})
    with new_output(path) as scratch:
        if max_pixels and "original_size" not in dataset.column_names:
            # Gold boxes are in the pixels of the image as it was, and the `iou` reward reads this to scale them.
            columns.setdefault("original_size", [_first_size(row) for row in dataset.select_columns(["images"])])
        write_rows(dataset, scratch, columns, lambda ref: embed(ref, max_pixels))


def _first_size(row: dict[str, Any]) -> list[int] | None:
    with suppress(DataError):  # writing it fails next, and names the row
        return list(upright_size(row["images"][0])) if row["images"] else None
    return None


def write_rows(dataset: Dataset, path: Path, columns: Mapping[str, Sequence[Any]], embed_image: Embed) -> None:
    for name, values in columns.items():
        if len(values) != len(dataset):
            raise DataError(f"The column {name} has {len(values):,} values for {len(dataset):,} rows. Give one each.")
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    added = extra_table(rows, widened({}, rows))
    kept = [name for name in dataset.column_names if name not in columns and name not in (ORIGIN, READ_AS)]
    features = {name: dataset.features[name] for name in kept} | Features.from_arrow_schema(added.schema)
    # A text or image set may have an empty column of the same name.
    optional = {name: kind for name, kind in OPTIONAL_FEATURES.items() if features.get(name) == kind}
    optional |= {"videos": OPTIONAL_FEATURES["videos"]} if "videos" in kept and most_videos(dataset) else {}
    schema = Features(features | FEATURES | optional).arrow_schema
    schema = schema.with_metadata({**schema.metadata, LAYOUT_KEY: str(LAYOUT_VERSION if optional else 1)})
    with pq.ParquetWriter(path, schema) as writer:
        tables = _tables(dataset, added, schema, embed_image, list(optional))
        for group in batches(tables, lambda table: table.nbytes, GROUP_ROWS // STEP):
            writer.write_table(pa.concat_tables(group))


def _tables(
    dataset: Dataset, added: pa.Table, schema: pa.Schema, embed_image: Embed, optional: list[str]
) -> Iterator[pa.Table]:
    stored, step = dataset.with_format("arrow"), 1 if "videos" in optional else STEP
    media = [name for name in ("images", *optional) if name != "tool_turns"]
    for start in tqdm(range(0, len(dataset), step), "Writing rows", unit_scale=step, unit=" rows", delay=2):
        table = stored[start : start + step]
        cells = {name: table[name] for name in table.column_names}
        cells |= {name: added[name].slice(start, step) for name in added.column_names}
        origins = cells[ORIGIN].to_pylist() if ORIGIN in cells else [f"Row {start + at}" for at in range(len(table))]
        for name in media:
            embedded = map(partial(_embed_cell, name, embed_image), table[name].to_pylist(), origins)
            cells[name] = pa.array(list(embedded), schema.field(name).type)
        yield pa.Table.from_arrays([cells[name] for name in schema.names], schema=schema)


def _embed_cell(column: str, embed_image: Embed, refs: Any, origin: str) -> list[dict[str, Any]] | None:
    with blamed_on(origin):
        if column != "videos":
            return refs and [embed_image(ref) for ref in refs]
        videos = read_video_refs(refs)
        return [_embed_video(video, embed_image, MOST_VIDEO_BYTES // len(videos)) for video in videos] or None


def _embed_video(ref: VideoRef, embed_image: Embed, most_bytes: int) -> VideoRef:
    """The file's own bytes, once it is known to open; a large video stays a path."""
    files = ref["frames"] or [ref]
    if not ref["frames"]:
        from vlm_grpo.data.video.file import VideoFile

        VideoFile(ref).header  # noqa: B018  (reading it checks it)
    sizes = (os.path.getsize(found) for it in files if it["bytes"] is None and (found := find_file(it["path"])))
    if sum(sizes) > most_bytes:
        logger.warning(f"{files[0]['path']}: the video is too large to embed, so its path is stored. Keep it there.")
        return ref
    if ref["frames"]:
        return ref | {"frames": [embed_image(frame) for frame in files]}
    return ref | {"bytes": read_bytes(ref), "path": ref["path"] and os.path.basename(ref["path"])}


def embed(ref: ImageRef, max_pixels: int | None = None) -> ImageRef:
    """The image's own bytes, once they are known to decode. Only an image over `max_pixels` is encoded again."""
    image = decode_image(ref)
    data, name = read_bytes(ref), ref["path"] and os.path.basename(ref["path"])
    if max_pixels is None or image.width * image.height <= max_pixels:
        return {"bytes": data, "path": name}
    size, buffer = size_within(image.size, max_pixels), io.BytesIO()
    image.resize(size, Image.Resampling.LANCZOS).save(buffer, "JPEG" if data[:2] == b"\xff\xd8" else "PNG", quality=95)
    return {"bytes": buffer.getvalue(), "path": name}


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path) and not is_empty_folder(path):
        raise DataError(f"{path} already exists, and nothing is overwritten. Choose another output, or delete it.")


@contextmanager
def new_output(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path at which to make a file or a folder. It becomes `path` if the block ends well."""
    path = Path(os.path.abspath(path))
    refuse_existing(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(path) as scratch:
            yield scratch
            refuse_existing(path)
    except OSError as error:
        raise DataError(f"{path} cannot be written ({error}). Free space, or choose another output.") from error
