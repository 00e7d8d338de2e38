"""Excel workbooks. A cell is read as the text that it shows, unless that would round its value."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_grpo.data.files.tables import HEADER_WITHIN, header_among, table_rows
from vlm_grpo.data.layouts.names import QUESTION_NAMES, plain_name
from vlm_grpo.data.layouts.refs import looks_like_image
from vlm_grpo.data.limits import MAX_WORKBOOK_BYTES
from vlm_grpo.data.rows import RawRow
from vlm_grpo.errors import DataError


def read_workbook(path: Path, named: frozenset[str], sheet_name: str | None) -> Iterator[RawRow]:
    sheet = _choose_sheet(_open(path), named, sheet_name)
    lines = _lines(sheet)
    above = header_among([cells for _, cells in lines[:HEADER_WITHIN]], named)
    if above is None:
        return
    # Pictures float over the cells, so which row one belongs to would be a guess. A logo lies above the header.
    anchors = [getattr(picture.anchor, "_from", None) for picture in sheet._images]
    has_pictures = any(anchor is None or anchor.row + 1 >= lines[above][0] for anchor in anchors)
    errors = {cell.row: cell for cell in sheet._cells.values() if cell.data_type == "e"}
    for row in table_rows(iter(lines[above:]), "Give that column a name."):
        if error := errors.get(row.line):
            yield RawRow({}, row.line, f"the cell {error.coordinate} holds {error.value}. Type its value.")
        elif has_pictures and not any(map(looks_like_image, row.values.values())):
            raise DataError("pasted pictures are not read. Save each as a file, and put its path in an `image` column.")
        else:
            yield row


def _open(path: Path) -> Any:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist() if "/media/" not in entry.filename)
        if size <= MAX_WORKBOOK_BYTES:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                return openpyxl.load_workbook(path, data_only=True)  # whole, or merged cells could not be seen
    except Exception as error:  # the archive, the XML parser and openpyxl raise their own types
        raise DataError(f"it is not a whole .xlsx workbook ({error}). Save it again, with no password.") from error
    raise DataError(f"it unpacks to over {MAX_WORKBOOK_BYTES // 2**20} MiB. Save the sheet as CSV UTF-8.")


def _choose_sheet(book: Any, named: frozenset[str], name: str | None) -> Any:
    def has_questions(sheet: Any) -> bool:
        top = (cell.value for (row, _), cell in sheet._cells.items() if row <= HEADER_WITHIN)
        return any(isinstance(text, str) and plain_name(text[:100]) in QUESTION_NAMES | named for text in top)

    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    sheets = [*filter(has_questions, visible)] or visible[:1]
    if name:
        sheets = [sheet for sheet in book.worksheets if sheet.title.casefold() == name.casefold()]
    if len(sheets) != 1:
        what = f"it has no sheet {name}" if name else "several of its sheets hold questions"
        raise DataError(f"{what}. Name one as FILE@SHEET. Sheets found: {', '.join(book.sheetnames)}.")
    return sheets[0]


def _lines(sheet: Any) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, by number. `iter_rows` would make every empty cell up to the last formatted one."""
    texts = {place: text for place, cell in sheet._cells.items() if (text := _text(cell))}
    for merged in sheet.merged_cells.ranges:  # a cell that is merged downwards holds for each of its rows
        if shared := texts.get((merged.min_row, merged.min_col)):
            texts |= {(row, merged.min_col): shared for row in range(merged.min_row, merged.max_row + 1)}
    lines: dict[int, list[str]] = {}
    for (row, column), text in sorted(texts.items()):
        cells = lines.setdefault(row, [])
        cells += [""] * (column - 1 - len(cells)) + [text]
    return list(lines.items())


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        value = datetime.timedelta(hours=value.hour, minutes=value.minute, seconds=value.second)
    if isinstance(value, datetime.timedelta):
        minutes, second = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{second:02}" * bool(second or "s" in cell.number_format)
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n").strip()


def _number(value: float, shown_as: str) -> str:
    """The formats 000, 0.00 and 0% give 007, 1.50 and 25%."""
    sign = "%" * shown_as.endswith("%")
    plain = f"{value * 100 if sign else value:.15g}"
    if digits := re.fullmatch(r"(0+)(?:\.(0+))?%?", shown_as):
        decimals = len(digits[2] or "")
        padded = f"{float(plain):0{len(digits[1]) + decimals + bool(decimals)}.{decimals}f}"
        plain = padded if float(padded) == float(plain) else plain
    return plain + sign
