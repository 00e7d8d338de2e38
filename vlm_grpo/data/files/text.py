"""Text files in the encodings and line endings that editors and spreadsheets write."""

import codecs
import gzip
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from vlm_grpo.data.limits import MAX_ROW_BYTES, ROW_TOO_LARGE
from vlm_grpo.errors import ConfigError, DataError

Warn = Callable[[str], object]  # takes words that follow the file's name

BLOCK = 2**18  # bytes, and on to the end of that line
EVIDENCE = 8 * 2**20  # bytes
UNICODE = ("utf-8", "utf-8-sig", *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")))
TRIED = (*UNICODE, *(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1259))), "gb18030")  # that holds 936


def check_encoding(name: str | None) -> None:
    try:
        "".encode(name or "utf-8")
    except LookupError as error:
        raise ConfigError(f"--encoding {name} is no text encoding. Give one such as utf-8, cp1252 or gbk.") from error


def guess_encoding(path: Path, warn: Warn) -> str:
    """chardet's verdict on the whole file.

    It takes its input in one piece. To bound that, blocks of plain ASCII are left out, and the rest is cut at 8 MiB.
    """
    import chardet

    evidence = bytearray()
    with _open_bytes(path) as file:
        while len(evidence) <= EVIDENCE and (block := file.read(BLOCK) + file.readline(BLOCK)):
            if not block.isascii() or b"\0" in block:
                evidence += block
    guess = chardet.detect(evidence, max_bytes=EVIDENCE, prefer_superset=True, include_encodings=TRIED)["encoding"]
    if guess is None:
        raise DataError("it does not look like text. Check the file, or name its encoding with --encoding.")
    if not codecs.lookup(guess).name.startswith("utf"):
        warn(f"is not UTF-8, and is read as {guess}. That is a guess: if it is wrong, pass --encoding.")
    return guess


def open_text(path: Path, encoding: str) -> TextIO:
    """Every line ending reads as a line feed, inside quoted cells too."""
    file = io.TextIOWrapper(_open_bytes(path), encoding=encoding)
    if file.buffer.peek(64).startswith(b"version https://git-lfs"):
        file.close()
        raise DataError("it is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return file


def bounded_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise DataError(f"line {number} {ROW_TOO_LARGE}")
        yield line.lstrip("\ufeff").rstrip("\x1a")  # joined files have marks inside; DOS ends a file with Ctrl-Z


def _open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")
