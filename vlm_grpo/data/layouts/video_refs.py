"""What a video cell points to: files, their bytes, or lists of frames. Nothing is decoded here."""

import math
import os
from typing import Any

from PIL.Image import Image

from vlm_grpo.data.layouts.golds import is_blank
from vlm_grpo.data.layouts.image_refs import SUFFIXES, as_listed, looks_like_image, read_refs
from vlm_grpo.data.rows import VideoRef
from vlm_grpo.errors import DataError

VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .ts .mts .flv .wmv .ogv .3gp".split())  # noqa: SIM905
SOURCE_KEYS = ("frames", "video", "video_url", "path", "url")
RATE_KEYS = ("sample_fps", "fps")
CUT_KEYS = ("video_start", "video_end", "start", "end", "start_time", "end_time")
IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"BM", b"II*\0", b"MM\0*")


def read_video_refs(cell: Any, folders: tuple[str, ...] = (), rate: Any = None) -> list[VideoRef]:
    """A cell's videos. A flat list of images is one video; `rate` is for lists of frames, one for all or one each."""
    cell = as_listed(cell, SUFFIXES + VIDEO_SUFFIXES)
    items = cell if isinstance(cell, list | tuple) and not (cell and _is_frame(cell[0])) else [cell]
    items = [item for item in items if not (is_blank(item) or _is_empty_record(item))]
    rates = rate if isinstance(rate, list) and len(rate) == len(items) else [rate] * len(items)
    return [read_video_ref(item, folders, each) for item, each in zip(items, rates, strict=True)]


def read_video_ref(item: Any, folders: tuple[str, ...] = (), rate: Any = None) -> VideoRef:
    if isinstance(item, list | tuple) and (frames := read_refs(item, folders)):
        return {"bytes": None, "path": None, "frames": frames, "fps": _rate(rate)}
    if isinstance(item, dict):
        refuse_cut(item)
        if is_blank(item.get("bytes")) and (key := next((it for it in SOURCE_KEYS if item.get(it)), None)):
            return read_video_ref(item[key], folders, next(filter(None, map(item.get, RATE_KEYS)), rate))
    is_file = item.get("bytes") if isinstance(item, dict) else isinstance(item, str | os.PathLike | bytes | bytearray)
    if is_file and (refs := read_refs([item], folders)):
        return refs[0] | {"frames": None, "fps": None}
    raise DataError(f"a video is given as {item!r:.60}. Give a path, a file's bytes, or a list of frames.")


def refuse_cut(video: dict[str, Any]) -> None:
    if cut := next((key for key in CUT_KEYS if video.get(key) is not None), None):
        raise DataError(f"a video has `{cut}`, and only whole videos are read. Cut the file, and remove the key.")


def looks_like_video(cell: Any) -> bool:
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell.startswith(b"\x1aE\xdf\xa3") or (
            cell[4:8] == b"ftyp" and cell[8:11] not in (b"avi", b"hei", b"mif")
        )
    if not isinstance(cell, str):
        return False
    is_path = len(cell) < 1024 and cell.strip().lower().endswith(VIDEO_SUFFIXES) and not cell.endswith(".ts")
    return is_path or cell.startswith("data:video/")


def _is_frame(item: Any) -> bool:
    """A GIF in a list of videos is a video."""
    if isinstance(item, dict):
        item = item.get("bytes") or item.get("path")
    if isinstance(item, bytes):
        return item.startswith(IMAGE_STARTS) or item[8:12] in (b"WEBP", b"avif")
    item = os.fspath(item) if isinstance(item, os.PathLike) else item
    is_still = isinstance(item, str) and looks_like_image(item) and not item.strip().lower().endswith(".gif")
    return is_still or isinstance(item, Image)


def _is_empty_record(item: Any) -> bool:
    return isinstance(item, dict) and all(value is None for value in item.values())


def _rate(cell: Any) -> float | None:
    if is_blank(cell):
        return None
    try:
        if 0 < (rate := float(cell)) < math.inf:
            return rate
    except (TypeError, ValueError):
        pass
    raise DataError(f"the frames' rate is {cell!r:.40}. Give a number of frames per second over 0.")
