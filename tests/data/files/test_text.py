import gzip
import json
import tracemalloc
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.data.samples import brief, encoded, picture
from vlm_grpo.data import load_rows
from vlm_grpo.data.files import json_rows
from vlm_grpo.data.files import text as text_files
from vlm_grpo.data.files.formats import read_file
from vlm_grpo.errors import ConfigError, DataError

CSV = 'image,question,answer\nim/é.png,"Two\nlines, ""quoted""",007\nim/é.png,Où?,NA\n'
ROWS = [('Two\nlines, "quoted"', "007", [(8, 6)]), ("Où?", "NA", [(8, 6)])]
OBJECTS = [{"image": "im/é.png", "question": question, "answer": answer} for question, answer, _ in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def separated(mark):
    return CSV.replace(",", mark).replace(f"lines{mark}", "lines,")


@pytest.fixture
def save(tmp_path):
    picture(tmp_path / "im" / "é.png")

    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


SAVED = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "blank.csv": "\n" + CSV.replace("007\n", "007\n\n,,\n") + "\n\n",
    "semicolon.csv": "sep=;\n" + separated(";"),
    "pipe.csv": separated("|"),
    "tabs.tsv": separated("\t"),
    "unicode.txt": separated("\t").encode("utf-16"),
    "western.csv": CSV.encode("cp1252"),
    "header.CSV": CSV.replace("image,question,answer", " Image , QUESTION ,Answer,,"),
    "title.csv": "Questions, answers and more\nExported today,,\n\n" + CSV,
    "note.csv": "Prompt:,v2\n" + CSV,
    "joined.csv": CSV.replace("007\n", "007\n\ufeffimage,question,answer\n"),
    "padded.csv": CSV.replace(",Où?,", ', "Où?" , '),
    "backslash.csv": CSV.replace("im/", ".\\im\\"),
    "mac.csv": CSV.replace("é", unicodedata.normalize("NFD", "é")),
    "fence.csv": f"```csv\n{CSV}```\n",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "bom.jsonl": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES,
    "fence.jsonl": f"```json\n{LINES}```",
    "array.jsonl": json.dumps(OBJECTS),
    "comment.json": "// exported\n" + json.dumps(OBJECTS, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "commas.json": ",\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "loose.json": json.dumps([row | {"score": float("nan")} for row in OBJECTS]).replace("\\n", "\n")[:-1] + ",]",
    "wide_without_mark.jsonl": LINES.encode("utf-16-be"),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}, indent=1),
    "by_id.json": json.dumps(dict(zip("ab", OBJECTS, strict=True))),
    "by_column.json": json.dumps({name: [row[name] for row in OBJECTS] for name in OBJECTS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in OBJECTS)) for name in OBJECTS[0]}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(save, name):
    assert brief(save(name, SAVED[name])) == ROWS


@pytest.mark.parametrize("around", ["%s", "[%s]"])
def test_golds_of_mixed_json_types_keep_their_spelling(save, around):
    written = ['"007"', "7", "1.50", "1e3", "true", '"1/2"', "[1, 2]", "123456789012345678901234567890", "0"]
    path = save("a.jsonl", around % "".join(f'{{"question": "Q", "answer": {gold}}}\n' for gold in written))
    assert [row[1] for row in brief(path)] == [gold.strip('"') for gold in written]


def test_quotes_inside_unquoted_cells_are_text(save):
    path = save("a.tsv", 'question\tanswer\nA 5" nail?\tnull\n"Up" means what?\tNone\n')
    assert brief(path) == [('A 5" nail?', "null", []), ('"Up" means what?', "None", [])]


@pytest.mark.parametrize(
    "cell", ["im/é.png;im/é.png", "\"['im\\é.png', 'im/é.png']\"", '"[""im/é.png"",""im/é.png""]"']
)
def test_a_cell_can_hold_several_paths(save, cell):
    assert brief(save("a.csv", f"images,question,answer\n{cell},Q,A\n")) == [("Q", "A", [(8, 6)] * 2)]


BROKEN = {
    "comma.csv": ("question,answer\nQ,A\nRed, or blue?,red\n", "line 3: it has 3 cells"),
    "quote.csv": ('question,answer\n"Q,A\nR,B\n', "row at line 2 cannot be read"),
    "twice.csv": ("question,answer,Answer\nQ,A,B\n", "answer twice"),
    "picture.csv": (encoded(), "does not look like text"),
    "latex.json": (r'[{"question": "\sqrt 2"}]', "line 1 .* backslash twice"),
    "latex.jsonl": (r'{"question": "\sqrt 2"}', "line 1.* backslash twice"),
    "half.json": ('[{"question": "\\ud83d", "answer": 1}]', "half of a character"),
    "header.csv": ("question,answer\n", "holds no rows"),
    "empty.json": ("", "holds no rows"),
    "cut.jsonl": (LINES + '{"question": "Q', "line 3: the line is not JSON"),
    "cut.json": (json.dumps(OBJECTS, indent=1)[:-1], "not closed"),
    "typo.json": ('[\n{"question": "Q",\n"answer" 1}]', "not JSON at line 3"),
    "fraction.json": ('[{"question": "Q", "answer": 1/2\n}]', "not JSON at line 1"),
    "deep.json": ("[" * 100_000 + "]" * 100_000, "nested over 32 deep"),
    "deep_cell.json": ('[{"question": "Q", "answer": 1, "x": ' + "[" * 100_000 + "]" * 100_000 + "}]", "nested over"),
    "deep.jsonl": ('{"question": "Q", "answer": 1, "x": ' + "[" * 500 + "]" * 500 + "}", "nested over 32 deep"),
    "deeper.jsonl": ('{"x": ' * 100_000 + "1" + "}" * 100_000, "line 1: the line is not JSON"),
    "half.jsonl": ('{"question": "\\ud83d", "answer": 1}', "half of a character"),
    "pointer.json": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.parquet": (b"PAR1 and no more", "cut.parquet: it cannot be read"),
    "book.xlsx": (b"PK", "not a whole .xlsx workbook"),
    "book.xls": (b"old", "Save a spreadsheet as .xlsx"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_the_cause(save, name):
    content, message = BROKEN[name]
    with pytest.raises(DataError, match=message):
        brief(save(name, content))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_an_oversized_row_is_refused_before_it_is_read_whole(save, name, monkeypatch):
    for module in (json_rows, text_files):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(json_rows, "CHUNK", 100)
    start = {"a.json": '[{"question": "', "a.jsonl": '{"question": "', "a.csv": "question,answer\n"}[name]
    with pytest.raises(DataError, match="over the limit"):
        brief(
            save(name, (start + "x" * 2_000_000).encode() + b"\xff"), encoding="utf-8"
        )  # reading to the end would be another error


CELLS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9), st.lists, max_leaves=4
)


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.fixed_dictionaries({"a": CELLS, "b": CELLS}), min_size=2, max_size=5), st.integers(8, 40))
def test_a_streamed_array_equals_the_array_read_whole(save, tmp_path, monkeypatch, rows, chunk):
    monkeypatch.setattr(json_rows, "CHUNK", chunk)
    text = json.dumps(rows, indent=1)
    save("a.json", text.replace("\n },", "\n }, // more"))
    read = list(read_file(str(tmp_path / "a.json")))
    assert [row.values for row in read] == rows


@pytest.mark.parametrize(
    ("question", "encoding", "named", "plain_rows"),
    [
        ("Is it 5 €?", "cp1252", "Windows-1252", 0),
        ("Is it 5 €?", "cp1252", "Windows-1252", 1100),
        ("图中有几个圆形？请数一数每种颜色的图形，然后回答问题。", "gbk", "GB18030", 0),
        ("Сколько кругов на этой картинке?", "cp1251", "Windows-1251", 0),
    ],
)
def test_a_guessed_encoding_is_named_at_every_read(save, caplog, question, encoding, named, plain_rows):
    text = "question,answer\n" + f"{'How many are there? ' * 15},1\n" * plain_rows + f"{question},3\n"
    path = save("a.csv", text.encode(encoding))
    assert [
        load_rows(path)[-1]["problem"],
        load_rows(path)[-1]["problem"],
        list(read_file(path))[-1].values["question"],
    ] == [question] * 3
    assert caplog.text.count(f"is read as {named}") == 3


def test_the_encoding_flag_overrides_the_guess(save, caplog):
    path = save("a.csv", "question,answer\n几个,3\n".encode("gbk"))
    assert brief(path, encoding="gbk") == [("几个", "3", [])] and not caplog.text
    with pytest.raises(DataError, match="cannot be decoded .*--encoding"):
        brief(path, encoding="utf-8")
    with pytest.raises(ConfigError, match="--encoding gkb is no text encoding"):
        brief(path, encoding="gkb")


def test_guessing_takes_less_memory_than_the_file(save, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "EVIDENCE", 2**17)
    save("small.csv", "Où?,1\n" * 9)
    save("a.csv", "Où?,1\n" * 2**20)
    text_files.guess_encoding(tmp_path / "small.csv", print)  # loads chardet's models
    tracemalloc.start()
    guess, peak = text_files.guess_encoding(tmp_path / "a.csv", print), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert guess == "utf-8" and peak < 2**22


def test_a_row_of_known_words_is_not_taken_for_the_header(save):
    path = save("a.csv", "question,answer,x,y\nHow many?,4,,\ntext,label,picture,photo\n")
    assert brief(path) == [("How many?", "4", []), ("text", "label", [])]
