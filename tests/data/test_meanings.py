"""An ambiguous gold means what the rest of its source shows, in training, validation and evaluation alike."""

import pytest
from datasets import Dataset
from PIL import Image

from tests.data.samples import jsonl, picture, questions
from vlm_grpo.data import DataArguments, Examples, load_eval_sets, load_rows
from vlm_grpo.data.load import train_meanings
from vlm_grpo.rewards import accuracy_reward

MATH = [r"\frac{1}{2}", r"2\sqrt{3}", "42", "7", r"\pi", "3/4"]
CHART = ["Spain", "2015", "42.5", "17", "2008", "Retail"]
BOXES = ["[5, 1, 30, 20]", "[12, 8, 20, 44]", "[3, 30, 25, 50]", "[40, 2, 70, 30]", "[1, 2, 8, 9]"]
YEAR = "2019", r"\frac{4038}{2}"


def reward(example, answer):
    columns = {name: [value] for name, value in example.columns.items()}
    return accuracy_reward([f"<answer>{answer}</answer>"], **columns)[0]


@pytest.mark.parametrize(
    ("others", "gold", "answer", "expected"),
    [
        (MATH, *YEAR, 1),
        (["18", "3", "70000", "540", "20", "64"], *YEAR, 1),
        (CHART, *YEAR, 0),
        (["2012", "45", "3.5", "2016", "80"], *YEAR, 0),
        ([], *YEAR, 0),
        (MATH, "120/80", "1.5", 1),
        (["72", "98.6", "16", "37.2", "88", "64", "12"], "120/80", "90/60", 0),
        (MATH, "025", "25", 1),
        (["90210", "10001", "60614", "73301", "94103", "33101"], "02134", "2134", 0),
        (MATH, "9:16", "18:32", 1),
        (["8:20", "11:05"], "9:16", "18:32", 0),
        (MATH, "2018-2019", "2019-2020", 0),  # no set writes a difference so
        (CHART, r"\frac{1}{2}", "0.5", 1),
        (BOXES, "[0, 0, 10, 20]", "[0, 0, 10, 10]", 0.5),
        (BOXES + CHART * 3, "[0, 0, 10, 20]", "[0, 0, 10, 10]", 0.5),
        (BOXES, "[[0, 0, 10, 20], [30, 30, 40, 40]]", "[[30, 30, 40, 40]]", 0.5),
        (CHART, "[2010, 2012, 2016, 2019]", "[2010, 2012, 2015, 2019]", 0),
        (CHART, "[12, 5, 30, 18]", "[12, 5, 30, 17]", 0),
        (["[1, 2, 3, 4]", "[2, 4, 6, 8]"] * 3, "[5, 10, 15, 20]", "[5, 10, 15, 21]", 0),
    ],
)
def test_the_other_golds_decide(tmp_path, others, gold, answer, expected):
    picture(tmp_path / "a.png", (80, 60))
    rows = questions(gold, *others)
    loaded = load_rows(jsonl(tmp_path / "a.jsonl", [row | {"image": "a.png"} for row in rows]))
    for_trl = [{"prompt": "Q", "solution": row["solution"], "image": Image.new("RGB", (80, 60))} for row in rows]
    for dataset in (loaded, loaded.select([0]), Dataset.from_list(for_trl)):
        assert reward(Examples(dataset)[0], answer) == expected


def test_mathematics_in_the_questions_counts():
    rows = [{"problem": "Find $m+n$.", "solution": gold} for gold in ("025", "204", "113")]
    assert reward(Examples(rows)[0], "25") == 1


def test_each_source_decides_for_its_own_rows_and_its_validation(tmp_path):
    for name, others, held_out in (("sums", MATH, CHART * 9), ("charts", CHART, MATH * 9)):
        jsonl(tmp_path / name / "train.jsonl", questions("2019", *others))
        jsonl(tmp_path / name / "test.jsonl", questions("2019", *held_out))
    sources = [tmp_path / "sums", tmp_path / "charts" / "train.jsonl"]
    held_out = [f"a={tmp_path}/sums@test", f"b={tmp_path}/charts/test.jsonl"]
    examples, args = Examples(load_rows(sources)), DataArguments(sources, eval_dataset_name=held_out)
    assert [reward(examples[at], YEAR[1]) for at in (0, 7)] == [1, 0]
    later = load_eval_sets(DataArguments(eval_dataset_name=held_out), train_meanings(args))
    for sets in (load_eval_sets(args), later):
        assert [reward(Examples(rows, trained=examples)[0], YEAR[1]) for rows in sets.values()] == [1, 0]


@pytest.mark.parametrize(("others", "expected"), [(["2020"], 1), (CHART * 9, 0)])
def test_another_source_follows_the_training_data_unless_it_speaks_for_itself(tmp_path, others, expected):
    train, rows = jsonl(tmp_path / "sums.jsonl", questions(*MATH)), questions("2019", *others)
    sets = load_eval_sets(DataArguments(train, eval_dataset_name=jsonl(tmp_path / "other.jsonl", rows)))
    assert reward(Examples(sets["other"])[0], YEAR[1]) == expected
    for trained in (Examples(load_rows(train)), Examples(questions(*MATH))):
        for dataset in (rows, load_rows(tmp_path / "other.jsonl")):
            assert reward(Examples(dataset, trained=trained)[0], YEAR[1]) == expected
