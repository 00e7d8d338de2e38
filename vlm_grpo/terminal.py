"""Users' text on a terminal, where a raw escape sequence could retitle the window or erase what was printed."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

# C0 and C1 controls but tab and newline, the marks that reverse the direction of text, and lone surrogates.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    r"""`str(text)` with each control character spelt out, as in `\x1b`. Newlines, tabs and every script are kept."""
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text).replace("\r\n", "\n"))


def tell(text: object) -> None:
    """A line on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shorten(text: str, limit: int) -> str:
    """Cut from the middle, since the answer is at the end."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-(limit // 2) :]}"


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> list[str]:
    """The first column holds users' text, and the others figures."""
    cells = [[printable(" ".join(str(cell).split()))[:60] for cell in row] for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([label.ljust(first), *map(str.rjust, figures, widths)]) for label, *figures in cells]


@contextmanager
def library_bars(shown: bool) -> Iterator[None]:
    """Transformers draws a bar on every rank for each load and each save."""
    from transformers.utils import logging as transformers_logging

    with ExitStack() as stack:
        if not shown and transformers_logging.is_progress_bar_enabled():
            transformers_logging.disable_progress_bar()
            stack.callback(transformers_logging.enable_progress_bar)
        yield


def show(text: object) -> bool:
    """Safe for users' text in any locale. Returns False when it finds that the reader has gone, as with `| head`."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return False
    return True
