"""Images as a person sees them: RGB, upright, and on white. They hold no pixels until something looks at them."""

import io
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vlm_grpo.data.layouts.refs import locate
from vlm_grpo.data.limits import MAX_IMAGE_PIXELS, MAX_ROW_PIXELS
from vlm_grpo.data.rows import ImageRef, blamed_on
from vlm_grpo.errors import DataError

Size = tuple[int, int]

SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
PNG_EXIF = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp", b"exif\0")  # the chunks that can hold a rotation


class LazyImage(Image.Image):
    """An RGB image that knows its size. Pillow calls `load` before it touches any pixel, as it does for a file."""

    def __init__(self, size: Size, decode: Callable[[], Image.Image]) -> None:
        super().__init__()
        self._mode, self._size, self._decode = "RGB", size, decode

    def load(self) -> Any:
        if self._im is None:
            self.im = self._decode().im
            self._size = self.im.size  # the file may have been replaced since its header was read
        return super().load()

    def __reduce__(self) -> tuple[Any, ...]:
        return Image.frombytes, (self.mode, self.size, self.tobytes())


class LazyImages(Sequence[Image.Image]):
    """A row's images. The pixels of each live only as long as the caller keeps that image."""

    def __init__(self, sizes: list[Size], decode: Callable[[int], Image.Image]) -> None:
        self.sizes, self._decode = sizes, decode
        self._in_use: WeakValueDictionary[int, LazyImage] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        return self._in_use.setdefault(at, LazyImage(self.sizes[at], partial(self._decode, at)))

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyImages, (self.sizes, self._decode)


def open_images(refs: list[Any], origin: str) -> Sequence[Image.Image]:
    """A row's images, from their headers alone. One that later fails to decode is blamed on `origin`."""
    return LazyImages(check_images(refs, decode=False), partial(_decode_later, refs, origin)) if refs else []


def check_images(refs: list[Any], decode: bool = True) -> list[Size]:
    """Their sizes. The error names every one that is at fault, and nothing past a limit is decoded."""
    sizes, faults = [], []
    for at, ref in enumerate(refs):
        try:
            sizes.append(upright_size(ref, at))
            if decode and sum(map(math.prod, sizes)) <= MAX_ROW_PIXELS:
                decode_image(ref, at)
        except DataError as error:
            faults.append(str(error))
    if (pixels := sum(map(math.prod, sizes))) > MAX_ROW_PIXELS:
        faults = [f"the images have {pixels:,} pixels, over the limit of {MAX_ROW_PIXELS:,} per row. Shrink them."]
    if faults:
        raise DataError(" Also, ".join(faults))
    return sizes


def decode_image(ref: ImageRef | Image.Image, at: int = 0) -> Image.Image:
    with _open(ref, at) as image:
        try:
            image.load()
            image = image.copy() if image is ref else image
            with suppress(Exception):  # a damaged EXIF block does not make the pixels unusable
                ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
        except Exception as error:  # Pillow's decoders raise many types
            raise DataError(f"{_name(ref, at)} cannot be decoded ({error}). Replace the file.") from error


def _decode_later(refs: list[Any], origin: str, at: int) -> Image.Image:
    with blamed_on(origin):
        return decode_image(refs[at], at)


def read_bytes(ref: ImageRef) -> bytes:
    return Path(locate(ref["path"])).read_bytes() if ref["bytes"] is None else ref["bytes"]


def upright_size(ref: ImageRef | Image.Image, at: int = 0) -> Size:
    """The size that decoding would give, from the header."""
    with _open(ref, at) as image:
        # The TIFF reader turns the size itself. The PNG reader decodes every pixel to look for an EXIF block.
        may_turn = image.format != "TIFF" and (
            image.format != "PNG" or not isinstance(ref, dict) or any(map(read_bytes(ref).__contains__, PNG_EXIF))
        )
        with suppress(Exception):  # as in decoding
            if may_turn and image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS:
                return image.height, image.width
        return image.size


def size_within(size: Size, pixels: int) -> Size:
    """Scaled down to at most this many pixels. A thin image's short side stops at one."""
    scale = min(math.sqrt(pixels / (size[0] * size[1])), 1)
    return min(max(int(size[0] * scale), 1), pixels), min(max(int(size[1] * scale), 1), pixels)


def _name(ref: ImageRef | Image.Image, at: int) -> str:
    return f"the image {ref['path']}" if isinstance(ref, dict) and ref["path"] else f"image {at + 1}"


def _open(ref: ImageRef | Image.Image, at: int) -> AbstractContextManager[Image.Image]:
    name = _name(ref, at)
    too_large = f"over the limit of {MAX_IMAGE_PIXELS:,} pixels per image. Shrink it."
    if isinstance(ref, Image.Image):
        image = ref
    else:
        source = locate(ref["path"]) if ref["bytes"] is None else io.BytesIO(ref["bytes"])
        try:
            image = Image.open(source)
        except Image.DecompressionBombError as error:
            raise DataError(f"{name} is {too_large}") from error
        except UnidentifiedImageError as error:
            raise DataError(f"{name} is empty, or in no format that Pillow reads. Replace the file.") from error
        except Exception as error:
            raise DataError(f"{name} cannot be opened ({error}). Replace the file.") from error
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise DataError(f"{name} is {image.width:,} x {image.height:,}, {too_large}")
    if not image.width * image.height:
        raise DataError(f"{name} has no pixels. Replace it.")
    return nullcontext(image) if image is ref else image


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        rgb = Image.new("RGB", image.size, "white")
        rgb.paste(rgba, mask=rgba)
    else:
        rgb = image.convert("RGB")
    rgb.info = {}  # or a processor would apply the EXIF rotation again
    return rgb


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    levels = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    hidden = levels == image.info["transparency"] if "transparency" in image.info else None
    low, high = min(float(levels.min()), 0.0), float(levels.max())
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    top = next((top for top in ranges if high <= top), high)
    levels -= low
    levels *= 255 / (top - low)
    if hidden is not None:
        levels[hidden] = 255
    return Image.fromarray(np.rint(levels, out=levels).astype(np.uint8))
