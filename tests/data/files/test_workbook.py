import datetime

import openpyxl
import pytest
from openpyxl.drawing.image import Image

from tests.data.samples import brief, picture
from vlm_grpo.data.files import workbook
from vlm_grpo.errors import DataError


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    for row in (["Questions for May"], [], [None, "Image", "Question", "Answer"]):
        book.active.append(row)
    return book


def saved(book, folder):
    book.save(folder / "book.xlsx")
    return str(folder / "book.xlsx")


def test_cells_read_as_they_are_shown_but_are_never_rounded(book, tmp_path):
    cells = {
        "2": (2.0, "General"),
        "0.3": (0.1 + 0.2, "General"),
        "007": (7, "000"),
        "1.50": (1.5, "0.00"),
        "3.14159": (3.14159, "0.00"),
        "7%": (0.07, "0%"),
        "12.5%": (0.125, "0%"),
        "2020-03-01": (datetime.datetime(2020, 3, 1), "d/m/yy"),
        "9:05": (datetime.time(9, 5), "h:mm"),
        "true": (True, "General"),
        "NA": (" NA ", "@"),
    }
    for value, shown_as in cells.values():
        book.active.append([None, "[]", "Q", value])
        book.active.cell(book.active.max_row, 4).number_format = shown_as
    assert [row[1] for row in brief(saved(book, tmp_path))] == list(cells)


def test_an_image_cell_merged_downwards_holds_for_each_row(book, tmp_path):
    picture(tmp_path / "a.png")
    for row in ([None, "a.png", "Q", 1], [None, None, "R", 2]):
        book.active.append(row)
    book.active.merge_cells("B4:B5")
    book.active.add_image(Image(tmp_path / "a.png"), "E1")  # a logo
    saved(book, tmp_path)
    assert brief(tmp_path) == [("Q", "1", [(8, 6)]), ("R", "2", [(8, 6)])]


def test_pasted_pictures_are_refused(book, tmp_path):
    book.active.append([None, None, "Q", 1])
    book.active.add_image(Image(picture(tmp_path / "a.png")), "B4")
    with pytest.raises(DataError, match="pasted pictures"):
        brief(saved(book, tmp_path))


def test_an_error_cell_is_a_fault_of_its_row(book, tmp_path):
    book.active.append([None, None, "Q", "#DIV/0!"])
    with pytest.raises(DataError, match="line 4: the cell D4 holds #DIV/0!"):
        brief(saved(book, tmp_path))


def test_a_sheet_must_be_named_only_where_several_hold_questions(book, tmp_path):
    book.active.append([None, "[]", "Q", 1])
    book.create_sheet("Notes", 0).append(["Read", "me"])
    assert brief(saved(book, tmp_path)) == [("Q", "1", [])]
    for row in (["question", "answer"], ["R", 2]):
        (book["Test"] if "Test" in book else book.create_sheet("Test")).append(row)
    with pytest.raises(DataError, match="FILE@SHEET. Sheets found: Notes, Sheet, Test"):
        brief(saved(book, tmp_path))
    assert brief(saved(book, tmp_path) + "@test") == [("R", "2", [])]


def test_a_workbook_too_large_to_hold_names_the_remedy(book, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(DataError, match="Save the sheet as CSV"):
        brief(saved(book, tmp_path))
