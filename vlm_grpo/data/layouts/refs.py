"""What an image or video cell points to: paths, bytes, base64, data URIs or frames. Nothing is decoded here."""

import base64
import math
import os
import re
import unicodedata
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlparse

from PIL.Image import Image

from vlm_grpo.data.layouts.golds import as_value, is_blank
from vlm_grpo.data.layouts.names import RATE_NAMES, plain_name
from vlm_grpo.data.rows import ImageRef, VideoRef
from vlm_grpo.errors import DataError

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jfif", ".ppm", ".pgm")
BASE64_STARTS = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR", "Qk", "SUkq", "TU0A", "AAAA")  # PNG, JPEG, GIF, WebP, ...
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .ts .mts .flv .wmv .ogv .3gp".split())  # noqa: SIM905
SOURCE_KEYS = ("frames", "video", "video_url", "path", "url")
RATE_KEYS = ("sample_fps", "fps")
CUT_KEYS = ("video_start", "video_end", "start", "end", "start_time", "end_time")
IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"BM", b"II*\0", b"MM\0*")
Folders = tuple[str, ...]  # in which a relative path is looked for, in this order


def read_refs(cell: Any, folders: Folders = ()) -> list[Any]:
    """A cell's images."""
    cell = _as_listed(cell)
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [_read_ref(item, folders) for item in items if not _is_empty(item)]


def looks_like_image(cell: Any) -> bool:
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if isinstance(cell, str):
        return cell[-8:].strip().lower().endswith(SUFFIXES) or cell.startswith(("data:image/", *BASE64_STARTS[:2]))
    return isinstance(cell, Image | bytes) or (isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes))


def _as_listed(cell: Any, suffixes: tuple[str, ...] = SUFFIXES) -> Any:
    """A cell that holds several files in another form, as a list of them."""
    if isinstance(cell, str):  # a spreadsheet's: a written list, or paths with a separator between them
        text = cell.strip()
        if text.startswith("[") and isinstance(listed := as_value(re.sub(r"\\[\\/]?", "/", text)), list):
            return listed
        pieces = re.split(r"\s*[;|,\n]\s*", text) if len(text) < 100_000 else []
        return pieces if len(pieces) > 1 and all(piece.lower().endswith(suffixes) for piece in pieces) else text
    if isinstance(cell, dict) and isinstance(cell.get("bytes", cell.get("path")), list):  # stored by column
        return [dict(zip(cell, values, strict=False)) for values in zip(*cell.values(), strict=False)]
    return cell


def _read_ref(item: object, folders: Folders) -> ImageRef | Image:
    if isinstance(item, Image):
        return item
    if isinstance(item, bytes | bytearray):
        return {"bytes": bytes(item), "path": None}
    if isinstance(item, dict):
        if isinstance(data := item.get("bytes"), bytes | str) and data:
            name = item.get("path") if isinstance(item.get("path"), str) else None
            return {"bytes": data if isinstance(data, bytes) else _decode_base64(data), "path": name}
        for key in ("path", "image", "url", "image_url"):
            if not is_blank(item.get(key)):
                return _read_ref(item[key], folders)
    if isinstance(item, str | os.PathLike):
        return _read_text(os.fspath(item).strip(), folders)
    raise DataError(f"an image is given as {item!r:.60}. Give a path, bytes, base64 or a data URI.")


def _read_text(text: str, folders: Folders) -> ImageRef:
    if text.startswith("data:"):
        return {"bytes": _decode_base64(text.partition(",")[2]), "path": None}
    if "." not in text and (len(text) > 1024 or (len(text) > 40 and text.startswith(BASE64_STARTS))):
        return {"bytes": _decode_base64(text), "path": None}
    if text.startswith("file://"):
        text = unquote(urlparse(text).path)
    elif URL.match(text):
        return {"bytes": None, "path": text}
    return {"bytes": None, "path": _resolve(text.replace("\\", "/"), folders)}


def _resolve(path: str, folders: Folders) -> str:
    """The first place where the file is; failing that, the first where it should be."""
    if path.startswith("~/"):
        return os.path.expanduser(path)
    places = [os.path.join(folder, path) for folder in folders] or [path]
    if len(folders) > 1 and path.startswith("/"):  # written to be appended to an image root
        places.append(folders[0] + path)
    place = next(filter(find_file, places), places[0]) if len(places) > 1 else places[0]
    return place if ".." in place else os.path.normpath(place)  # `..` after a symbolic link is not the same folder


def _decode_base64(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(unquote(text) + "==")
    except ValueError as error:
        raise DataError(f"an image's or a video's base64 text is damaged ({error}). Encode it again.") from error


def find_file(path: str) -> str | None:
    """macOS and Linux spell an accented name in different code points."""
    if os.path.isfile(path):
        return path
    folder, name = os.path.split(path)
    for form in ("NFC", "NFD"):
        for spelling in (os.path.join(folder, unicodedata.normalize(form, name)), unicodedata.normalize(form, path)):
            if spelling != path and os.path.isfile(spelling):
                return spelling
    return None


def locate(path: str, kind: str = "image") -> str:
    if found := find_file(path):
        return found
    if URL.match(path):
        remedy = "Run data_tools/download_images.py first" if kind == "image" else "Download it first"
        raise DataError(f"the {kind} {path:.300} is a URL, and training fetches none. {remedy}.")
    if os.path.isdir(path):
        raise DataError(f"the {kind} {path:.500} is a folder. Give a file, or list a video's frames in order.")
    raise DataError(f"the {kind} file {path:.500} does not exist. Correct the path, or set --image_root.")


def read_video_refs(cell: Any, folders: Folders = (), rate: Any = None) -> list[VideoRef]:
    """A cell's videos. A flat list of images is one video; `rate` is for lists of frames, one for all or one each."""
    cell = _as_listed(cell, SUFFIXES + VIDEO_SUFFIXES)
    items = cell if isinstance(cell, list | tuple) and not (cell and _is_frame(cell[0])) else [cell]
    items = [item for item in items if not _is_empty(item)]
    rates = rate if isinstance(rate, list) and len(rate) == len(items) else [rate] * len(items)
    return [read_video_ref(item, folders, each) for item, each in zip(items, rates, strict=True)]


def read_video_ref(item: Any, folders: Folders = (), rate: Any = None) -> VideoRef:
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
        is_mp4 = cell[4:8] == b"ftyp" and cell[8:11] not in (b"avi", b"hei", b"mif")
        return is_mp4 or cell.startswith(b"\x1aE\xdf\xa3")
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


def _is_empty(item: object) -> bool:
    return is_blank(item) or (isinstance(item, dict) and all(value is None for value in item.values()))


def frame_rate(values: dict[str, Any]) -> object:
    """The cell that gives the rate of the row's lists of frames."""
    cells = {plain_name(column): value for column, value in values.items() if value is not None}
    return next((cells[name] for name in RATE_NAMES if name in cells), None)


def _rate(cell: Any) -> float | None:
    if is_blank(cell):
        return None
    with suppress(TypeError, ValueError):
        if 0 < (rate := float(cell)) < math.inf:
            return rate
    raise DataError(f"the frames' rate is {cell!r:.40}. Give a number of frames per second over 0.")
