"""A file of any known format, as raw rows."""

import logging
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from vlm_grpo.data.files.json_rows import read_json
from vlm_grpo.data.files.tables import read_table
from vlm_grpo.data.files.text import Warn, check_encoding, guess_encoding, open_text
from vlm_grpo.data.files.workbook import read_workbook
from vlm_grpo.data.rows import RawRow
from vlm_grpo.errors import DataError
from vlm_grpo.terminal import printable

JSON, TABLE, PARQUET = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab"), (".parquet", ".pq")
WORKBOOK = (".xlsx", ".xlsm")
FORMATS = (*JSON, *TABLE, *PARQUET, ".arrow", *WORKBOOK)
TEXT = (*JSON, *TABLE, ".txt")

logger = logging.getLogger(__name__)


def file_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(name: str, encoding: str | None = None) -> Iterator[RawRow]:
    """`-` is standard input. That, a pipe and a file of no known format are read as JSON Lines."""
    check_encoding(encoding)
    path = Path(name).expanduser()
    with reading(name), tempfile.NamedTemporaryFile(suffix=".jsonl") as copy:
        if not (path.is_file() and file_format(path) in FORMATS):  # the readers need to seek
            with nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb") as source:
                shutil.copyfileobj(source, copy)
            copy.flush()
            path = Path(copy.name)
        yield from read_path(path, frozenset(), encoding, lambda text: logger.warning(printable(f"{name} {text}")))


def read_path(
    path: Path, named: frozenset[str], encoding: str | None, warn: Warn, sheet: str | None = None
) -> Iterator[RawRow]:
    """`named` holds the columns that flags name."""
    kind = file_format(path)
    if kind in TEXT:
        with open_text(path, encoding or guess_encoding(path, warn)) as file:
            yield from read_json(file, kind != ".json") if kind in JSON else read_table(file, named)
    elif kind in WORKBOOK:
        yield from read_workbook(path, named, sheet)
    else:
        from pyarrow import ArrowException

        from vlm_grpo.data.files import arrow  # `score` on a text file need not wait for `datasets`

        try:
            yield from arrow.read_parquet(path, named) if kind in PARQUET else arrow.read_dataset(path, named)
        except ArrowException as error:
            raise ValueError(error) from error


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into a message that names it."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{name}: {error}") from error
    except UnicodeError as error:
        raise DataError(f"{name}: it cannot be decoded ({error}). Name its encoding with --encoding.") from error
    except (OSError, ValueError, EOFError, RecursionError, zlib.error) as error:
        raise DataError(f"{name}: it cannot be read ({error}). Check the path, or save it again.") from error
