"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import TextIO

from vlm_grpo.data.files.text import bounded_lines
from vlm_grpo.data.layouts.names import KNOWN_NAMES, QUESTION_NAMES, plain_name
from vlm_grpo.data.limits import MAX_ROW_BYTES
from vlm_grpo.data.rows import RawRow
from vlm_grpo.errors import DataError

SEPARATORS = ",\t;|"
HEADER_WITHIN = 50  # lines


def read_table(file: TextIO, named: frozenset[str]) -> Iterator[RawRow]:
    """`named` holds the columns that flags name: they help to tell the header from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    start = [line[:10_000] for line in islice(bounded_lines(file), HEADER_WITHIN)]
    if not any(line.strip() for line in start):
        return
    splits = [next(csv.reader([line], delimiter=mark), []) for line in start for mark in SEPARATORS]
    above, mark = divmod(header_among(splits, named, len(SEPARATORS)) or 0, len(SEPARATORS))
    file.seek(0)
    records = _records(islice(bounded_lines(file), above, None), SEPARATORS[mark], above)
    yield from table_rows(records, f"Put quotes around text that holds {SEPARATORS[mark]!r}.")


def table_rows(records: Iterator[tuple[int, list[str]]], remedy: str) -> Iterator[RawRow]:
    """From the header on, each record with its line. `remedy` is for a row that is wider than the header."""
    _, header = next(records)
    names = [plain_name(cell) or cell for cell in header if cell]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise DataError(f"its header has {', '.join(twice)} twice. Rename one. Columns found: {', '.join(header)}.")
    width = max((at for at, name in enumerate(header, 1) if name), default=0)
    for line, cells in records:
        if any(cells[width:]):
            yield RawRow({}, line, f"it has {len(cells)} cells and the header has {width}. {remedy}")
        elif any(cells) and cells not in (header, ["```"]):  # joined files repeat the header; pasted ones have a fence
            yield RawRow({name: cell or None for name, cell in zip_longest(header, cells) if name}, line)


def header_among(lines: list[list[str]], named: frozenset[str], ways: int = 1) -> int | None:
    """The line with the most known names, or else the first with several cells. Each may come split in several ways.

    Once a line names the question, only a wider one can take its place: a row of data can hold such words too.
    """
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in lines]
    best, best_names = 0, set[str]()
    for at, cells in enumerate(lines):
        known = {plain_name(cell[:100]) for cell in cells} & (KNOWN_NAMES | named) if widths[at] > 1 else set()
        if len(known) > len(best_names) and (widths[at] > widths[best] or not best_names & (QUESTION_NAMES | named)):
            best, best_names = at, known
    if best_names:
        return best
    first = next((at for least in (2, 1) for at, width in enumerate(widths) if width >= least), None)
    return None if first is None else max(range(first, first - first % ways + ways), key=widths.__getitem__)


def _records(lines: Iterator[str], separator: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """Each record with its first line. A quote left open is an error, or it would swallow the rows after it."""
    number = above
    for line in lines:
        number += 1
        reader = csv.reader(chain([line], lines), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader, [])
        except csv.Error as error:
            if reader.line_num > 1 or "expected after" not in str(error):
                raise DataError(
                    f"the row at line {number} cannot be read ({error}). Close its quote, and write a quote inside "
                    'a quoted cell as "".'
                ) from error
            cells = _split_loosely(line, separator)
        yield number, [cell.strip() for cell in cells]
        number += reader.line_num - 1


def _split_loosely(line: str, separator: str) -> list[str]:
    """Text follows a closing quote: padding after a quoted cell, or else quotes that belong to the text."""
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    if all(f'"{cell.strip()}"' in line or cell.strip().replace('"', '""') in line for cell in cells):
        return cells
    return line.split(separator)
