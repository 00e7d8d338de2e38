"""What an image cell points to: paths, bytes, base64 and data URIs. Nothing is decoded here."""

import base64
import os
import re
import unicodedata
from typing import Any
from urllib.parse import unquote, urlparse

from PIL.Image import Image

from vlm_grpo.data.layouts.golds import as_value, is_blank
from vlm_grpo.data.rows import ImageRef
from vlm_grpo.errors import DataError

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jfif", ".ppm", ".pgm")
BASE64_STARTS = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR", "Qk", "SUkq", "TU0A", "AAAA")  # PNG, JPEG, GIF, WebP, ...
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")


def read_refs(cell: Any, folders: tuple[str, ...] = ()) -> list[Any]:
    """A cell's images. A relative path is looked for in each of `folders`."""
    cell = as_listed(cell)
    items = cell if isinstance(cell, list | tuple) else [cell]
    refs = (_read_ref(item, folders) for item in items if not is_blank(item))
    return [ref for ref in refs if ref is not None]


def looks_like_image(cell: Any) -> bool:
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if isinstance(cell, str):
        return cell[-8:].strip().lower().endswith(SUFFIXES) or cell.startswith(("data:image/", *BASE64_STARTS[:2]))
    return isinstance(cell, Image | bytes) or (isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes))


def as_listed(cell: Any, suffixes: tuple[str, ...] = SUFFIXES) -> Any:
    """A cell that holds several files in another form, as a list of them."""
    if isinstance(cell, str):
        cell = _split_text(cell.strip(), suffixes)
    if isinstance(cell, dict) and isinstance(cell.get("bytes", cell.get("path")), list):  # stored by column
        cell = [dict(zip(cell, values, strict=False)) for values in zip(*cell.values(), strict=False)]
    return cell


def _split_text(text: str, suffixes: tuple[str, ...]) -> Any:
    """A spreadsheet holds several paths in one cell: as a written list, or with a separator between them."""
    if text.startswith("[") and isinstance(listed := as_value(re.sub(r"\\[\\/]?", "/", text)), list):
        return listed
    pieces = re.split(r"\s*[;|,\n]\s*", text) if len(text) < 100_000 else []
    return pieces if len(pieces) > 1 and all(piece.lower().endswith(suffixes) for piece in pieces) else text


def _read_ref(item: Any, folders: tuple[str, ...]) -> Any:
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
        if all(value is None for value in item.values()):
            return None
    if isinstance(item, str | os.PathLike):
        return _read_text(os.fspath(item).strip(), folders)
    raise DataError(f"an image is given as {item!r:.60}. Give a path, bytes, base64 or a data URI.")


def _read_text(text: str, folders: tuple[str, ...]) -> ImageRef:
    if text.startswith("data:"):
        return {"bytes": _decode_base64(text.partition(",")[2]), "path": None}
    if "." not in text and (len(text) > 1024 or (len(text) > 40 and text.startswith(BASE64_STARTS))):
        return {"bytes": _decode_base64(text), "path": None}
    if text.startswith("file://"):
        text = unquote(urlparse(text).path)
    elif URL.match(text):
        return {"bytes": None, "path": text}
    return {"bytes": None, "path": _resolve(text.replace("\\", "/"), folders)}


def _resolve(path: str, folders: tuple[str, ...]) -> str:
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
