import pytest
from datasets import Dataset

from tests.data.samples import jsonl, read, shown
from vlm_grpo.cli.score import with_answers
from vlm_grpo.data import Examples, PromptStyle, load_rows, read_example, write_parquet
from vlm_grpo.data.layouts.golds import WrittenFloat
from vlm_grpo.errors import DataError

COLOURS = ["red", "sky blue", "green"]
LISTED = "Why?\nA. red\nB. sky blue\nC. green"


@pytest.fixture
def write(tmp_path):
    return lambda *rows: jsonl(tmp_path / "rows.jsonl", [{"question": "Why?"} | row for row in rows])


def text(example):
    return shown(example)[-1][1]


@pytest.mark.parametrize(
    "options",
    [
        {"choices": COLOURS},
        {"options": str(COLOURS)},
        {"candidates": COLOURS},
        dict(zip(["a0", "a1", "a2"], COLOURS, strict=True)),
        {"Options": "['red' 'sky blue'\n 'green']"},
        {"options": "red | sky blue | green"},
        {"option": "A. red; B. sky blue; C. green"},
        {"choices": {"b": "sky blue", "a": "red", "c": "green", "d": None}},
        {"choices": {"text": COLOURS, "label": ["A", "B", "C"]}},
        {"choices": [{"label": letter, "text": colour} for letter, colour in zip("ABC", COLOURS, strict=True)]},
        dict(zip("ABCD", [*COLOURS, "nan"], strict=True)),
        dict(zip(["choice_a", "choice_b", "choice_c"], COLOURS, strict=True)),
        dict(zip(["Option 1", "Option 2", "Option 3"], COLOURS, strict=True)),
    ],
)
def test_options_reach_the_prompt_and_the_grader(write, options):
    path = write(options | {"answer": "B"})
    for example in (read(path)[0], read_example({"question": "Why?", "answer": "B"} | options, 0, PromptStyle("", ""))):
        assert (text(example), example.problem, example.columns["choices"]) == (LISTED, "Why?", COLOURS)
    assert text(read(path, PromptStyle("", "", show_options=False))[0]) == "Why?"


def test_letters_are_neither_doubled_nor_moved(write):
    labelled, gap = read(
        write({"choices": ["(A) x", "(B) y"], "answer": "B"}, {"A": 1, "B": "", "C": 3, "answer": "C"})
    )
    assert (text(labelled), text(gap)) == ("Why?\nA. x\nB. y", "Why?\nA. 1\nC. 3")


@pytest.mark.parametrize(
    ("question", "is_listed"),
    [
        ("Which? (A) 3 (B) $5$", True),
        ("Which?\nA: 3\nB: 5", True),
        ("Which?\n- 3\n- 5", True),
        ("Which? Options: 3, 5", True),
        ("Is 3 more than 5?", False),
        ("Point A. 3 lines meet at B. Which?", False),
    ],
)
def test_options_that_the_question_lists_are_not_repeated(write, question, is_listed):
    (example,) = read(write({"question": question, "choices": ["3", "5"], "answer": "A"}))
    assert text(example) == question + "\nA. 3\nB. 5" * (not is_listed)


def test_a_rows_own_prompt_gets_no_options_but_its_index_is_read(write):
    (example,) = read(write({"prompt": [{"role": "user", "content": "Pick."}], "choices": COLOURS, "answer": 0}))
    assert (text(example), example.solution, example.columns["choices"]) == ("Pick.", "A", COLOURS)


@pytest.mark.parametrize(
    ("choices", "golds", "expected"),
    [
        (COLOURS, [1, 0, "2", 1.0], ["B", "A", "C", "B"]),
        (COLOURS, [1, 3], ["A", "C"]),
        (COLOURS, ["red", "green", "C", 0], ["red", "green", "C", "A"]),
        (COLOURS, [[2, 0], ["C", "B"], ["red", "green"]], ["A, C", "B, C", "A, C"]),
        (["2", "3", "4"], ["2", "3"], ["2", "3"]),
        (["2 cm", "30 cm", "40 cm"], [2, 30], ["2", "30"]),
        (["2", "3", "4"], [2, 0, 1], ["C", "A", "B"]),
        ({"1": "x", "2": "y"}, [1], ["A"]),
        (["[1, 2]", "[0, 1]"], ["[0, 1]"], ["[0, 1]"]),
    ],
)
def test_the_rows_together_show_what_a_number_means(write, tmp_path, choices, golds, expected):
    rows = [{"question": "Why?", "choices": choices, "answer": gold} for gold in golds]
    loaded = load_rows(write(*rows))
    write_parquet(loaded, tmp_path / "again.parquet")
    for examples in (Examples(loaded), Examples(rows), Examples(load_rows(tmp_path / "again.parquet"))):
        assert [example.columns["solution"] for example in examples] == examples.column("solution") == expected


@pytest.mark.parametrize(
    ("choices", "readings"),
    [(COLOURS, {"index0": "B", "index1": "A"}), (["5", "6", "1"], {"text": "1", "index0": "B", "index1": "A"})],
)
def test_an_ambiguous_index_is_refused_and_each_named_flag_settles_it(write, choices, readings):
    path = write({"choices": choices, "answer": 1})
    with pytest.raises(DataError, match=f"Row 0 .*--gold_format {' or '.join(readings)}"):
        read(path, skip_bad_rows=True)
    assert {name: read(path, gold_format=name)[0].solution for name in readings} == readings


def test_one_mistyped_gold_does_not_turn_texts_into_indices(write):
    rows = [{"choices": ["3", "1", "2"], "answer": gold} for gold in "123" * 7]
    examples = read(write(*rows, {"choices": ["7", "8", "9"], "answer": "3"}))
    assert [example.solution for example in examples[:3]] == ["1", "2", "3"]


def test_a_table_cannot_tell_a_text_from_an_index(tmp_path):
    (tmp_path / "a.csv").write_text("question,A,B,C,answer\nWhy?,2,3,4,2\n")
    with pytest.raises(DataError, match="--gold_format"):
        read(tmp_path / "a.csv")


def test_an_index_beyond_the_options_is_a_fault_of_its_row(write):
    with pytest.raises(DataError, match="(?s)1 of 2 rows.*Row 1 .*7 is none of its 3 options, counting from 0"):
        read(write({"choices": COLOURS, "answer": 0}, {"choices": COLOURS, "answer": 7}))


def test_an_explanation_beside_an_index_is_the_worked_answer(write):
    (example,) = read(write({"choices": COLOURS, "answer": 0, "solution": "Blood has that colour."}))
    assert (example.solution, example.columns["worked_answer"]) == ("A", "Blood has that colour.")


def test_columns_that_are_not_options_can_be_left_alone(write):
    assert text(read(write({"a": 3, "b": 4, "answer": 7}))[0]) == "Why?"
    path = write({"options": "red, blue", "answer": "red"})
    with pytest.raises(DataError, match="cannot be told apart.*--options_column none"):
        read(path)
    columns = read(path, options_column="none")[0].columns
    assert (columns["options"], columns["original_options"]) == (None, "red, blue")
    assert text(read(write({"x": "up", "y": "down", "answer": "A"}), options_column="y,x")[0]) == "Why?\nA. down\nB. up"


@pytest.mark.parametrize(
    ("row", "gold", "answers"),
    [
        ({"answers": ["navy", "blue", "blue"]}, "blue", ["navy", "blue", "blue"]),
        ({"Answers": "['navy', 'blue']"}, "navy", ["navy", "blue"]),
        ({"answers": [{"answer": "a"}, {"answer": "b"}], "multiple_choice_answer": "b"}, "b", ["a", "b"]),
        ({"answers": {"text": ["x", "y"], "answer_start": [1, 5]}}, "x", ["x", "y"]),
        ({"answer": "NYC", "answers": ["New York"]}, "NYC", ["NYC", "New York"]),
        ({"direct_answers": [2, 3, 2], "response": "Some text"}, "2", ["2", "3", "2"]),
        ({"answers": [1, 2, 30, 40]}, "[1, 2, 30, 40]", ["[1, 2, 30, 40]"]),
        ({"answer": ["red", "blue"]}, '["red", "blue"]', None),
    ],
)
def test_accepted_answers_keep_their_repeats_and_the_gold_is_one_text(write, row, gold, answers):
    for example in (read(write(row))[0], read_example({"question": "Why?"} | row, 0)):
        assert (example.solution, example.columns["solution"], example.columns.get("answers")) == (gold, gold, answers)


def test_answers_that_may_be_options_are_refused_and_either_flag_settles_it(write):
    path = write({"answers": COLOURS, "correct_answer": "red"})
    with pytest.raises(DataError, match="--options_column answers or --answers_column answers"):
        read(path)
    as_options, as_answers = read(path, options_column="answers")[0], read(path, answers_column="answers")[0]
    assert (text(as_options), as_options.columns["answers"], as_answers.columns["answers"]) == (LISTED, None, COLOURS)
    assert read(write({"answer": COLOURS}), answers_column="answer")[0].columns["answers"] == COLOURS


def test_a_parquet_file_of_the_first_release_is_read_as_its_source_would_be(tmp_path):
    empty = {"images": [], "problem": "Why?", "worked_answer": None, "history": [], "prompt": None}
    stored = [
        empty | {"solution": "0", "answer": "0", "choices": COLOURS, "answers": None},
        empty | {"solution": '["x", "y", "y"]', "answer": None, "choices": None, "answers": ["x", "y", "y"]},
    ]
    Dataset.from_list(stored).to_parquet(tmp_path / "old.parquet")
    assert [(text(row), row.solution) for row in read(tmp_path / "old.parquet")] == [(LISTED, "A"), ("Why?", "y")]


def test_rows_of_completions_get_the_same_columns():
    rows = [
        {"completion": "x", "solution": WrittenFloat("1.50")},
        {"completion": "x", "solution": "<answer>2</answer>"},
        {"completion": "x", "solution": 0, "A": "up", "B": "down"},
        {"completion": "x", "answers": ["a", "b", "b"]},
    ]
    read = with_answers(rows, None, ["Row"] * 4)
    assert [row["solution"] for row in read] == ["1.50", "<answer>2</answer>", "A", "b"]
    assert (read[2]["choices"], read[3]["answers"]) == (["up", "down"], ["a", "b", "b"])


def test_the_template_can_use_any_column_and_nothing_else(write):
    row = {
        "Hint": "{question} {column:answer}",
        "meta": {"unit": "cm"},
        "note": None,
        "answer": "B",
        "choices": COLOURS,
    }
    style = PromptStyle("", "{column:hint}|{question}|{column:meta.unit}{column:note} \\boxed{answer} {solution}")
    assert (
        text(read(write(row), style)[0]) == f"{{question}} {{column:answer}}|{LISTED}|cm \\boxed{{answer}} {{solution}}"
    )
    assert text(read(write(row), PromptStyle("", "{question}\n{column:choices}", show_context=False))[0]) == LISTED
    with pytest.raises(DataError, match="{column:hnt}, but there is no such column. Columns found: .*Hint"):
        read(write(row), PromptStyle("", "{question}{column:hnt}"))


@pytest.mark.parametrize("golds", [["red", "green"], ["A", "C"]])
def test_options_under_an_unknown_name_are_refused_until_a_flag_names_them(write, golds):
    path = write(*({"picks": COLOURS, "answer": gold} for gold in golds))
    with pytest.raises(DataError, match="--options_column picks, --answers_column picks"):
        read(path)
    assert [text(read(path, options_column=name)[0]) for name in ("picks", "none")] == [LISTED, "Why?"]


@pytest.mark.parametrize(
    ("rows", "accepted"),
    [
        ({"Is it red?": 1, "In the chart, does it rise?": "0", "How many?": 2}, [["1", "yes"], ["0", "no"], None]),
        ({"The cat is asleep.": "1", "The dog is awake.": "0"}, [["1", "yes"], ["0", "no"]]),
        ({"How many cats are there?": 1, "What is 1 - 1?": 0}, [None, None]),
        ({"There are some cats. Give their number.": 1, "And dogs?": 2}, [None, None]),
    ],
)
def test_one_and_zero_also_stand_for_yes_and_no(write, rows, accepted):
    examples = read(write(*({"question": question, "answer": gold} for question, gold in rows.items())))
    assert [example.columns.get("answers") for example in examples] == accepted


def test_answers_that_are_joined_in_a_cell_are_split_or_refused(write):
    cells = {"NYC | New York": ["NYC", "New York"], "|x|": ["|x|"], "P(A|B)": ["P(A|B)"], "1,234": ["1,234"]}
    assert [row.columns["answers"] for row in read(write(*({"answers": it} for it in cells)))] == list(cells.values())
    with pytest.raises(DataError, match="could be one answer or several.*--answers_column answers"):
        read(path := write({"answers": "LA; Los Angeles"}, {"answers": "Paris, France"}))
    found = [row.columns["answers"] for row in read(path, answers_column="answers")]
    assert found == [["LA", "Los Angeles"], ["Paris, France"]]


def test_a_hint_and_an_input_reach_the_prompt_once(write, tmp_path):
    path = write({"hint": "Look up.", "answer": "A"}, {"hint": "", "answer": "A"}, {"hint": "Why", "answer": "A"})
    assert list(map(text, read(path))) == ["Look up.\nWhy?", "Why?", "Why?"]
    assert text(read(path, PromptStyle("", "{question} {column:hint}"))[0]) == "Why? Look up."
    assert text(read(path, PromptStyle("", "", show_context=False))[0]) == "Why?"
    alpaca = jsonl(tmp_path / "a.jsonl", [{"instruction": "Add.", "input": "2 and 3", "output": "5"}])
    assert text(read(alpaca)[0]) == "Add.\n2 and 3"
