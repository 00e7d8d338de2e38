import json
import re
import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.evaluation.parrot import parrot
from tests.launching import flags, write_rows
from vlm_grpo import cli
from vlm_grpo.evaluation.intervals import difference

FIRST_RELEASE = Path(__file__).with_name("first_release")  # as 77c90e3 wrote it, for a model that always answers 0
SECOND_RELEASE = FIRST_RELEASE.with_name("second_release")  # as 47dbc69 did, for one that says "The answer is 0."

GOLDS = "0011111111" * 2 + "2222"


def evaluate(model, data, output, **changes):
    usual = {"max_completion_length": 6, "shuffle_images": False}
    argv = flags(model_name_or_path=model, dataset_name=data, output_dir=output, **usual | changes)
    assert cli.main(["eval", *argv]) == 0


def compare(capsys, *argv):
    capsys.readouterr()
    status = cli.main(["compare", *map(str, argv)])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def cells(text, label):
    return re.split(r"  +", next(line.strip() for line in text.splitlines() if line.strip().startswith(label)))[1:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`eval0` and `eval1` are of models that always answer 0 and 1."""
    folder = tmp_path_factory.mktemp("compare")
    rows = [
        {"problem": f"Question {row}?", "solution": gold, "set": "early\x1b[2J" if row < 10 else "late"}
        | {"meta": {"skills": ["count", "read"][: row % 3]}}
        for row, gold in enumerate(GOLDS)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    for answer in "01":
        model = parrot("qwen2_vl", folder / answer, [f"<answer>{answer}</answer>"])
        evaluate(model, folder / "rows.json", folder / f"eval{answer}", by="set")
    return folder


def test_it_prints_the_paired_difference_and_the_rows_fixed_and_broken(folder, capsys):
    status, text = compare(capsys, folder / "eval0", folder / "eval1", "--show", 4)
    change = difference([gold == "1" for gold in GOLDS], [gold == "0" for gold in GOLDS])
    assert status == 0 and cells(text, "B minus A") == f"{change:+}".split("  ")
    assert (cells(text, "fixed"), cells(text, "broken")) == (["16"], ["4"])
    assert "B is not clearly better than always answering '1'." in text and "B is better" not in text
    fixed, broken = (re.findall(r"Question (\d+)", part) for part in text.split("Broken:"))
    assert (fixed, broken) == (["2", "3", "4", "5"], ["0", "1", "10", "11"])
    assert "gold '1', A '0', B '1'" in text and "settings differ" not in text
    assert "B is worse than A." in compare(capsys, folder / "eval1", folder / "eval0")[1]
    assert "No clear difference" in compare(capsys, folder / "eval1", folder / "eval1")[1]


def test_by_splits_eval_and_compare_by_any_column(folder, capsys):
    split = json.loads((folder / "eval1" / "summary.json").read_text())["sets"]["rows"]["by"]["set"]
    assert [(own["rows"], own["mean"]) for own in split.values()] == [(14, 8 / 14), (10, 0.8)]
    text = compare(capsys, folder / "eval0", folder / "eval1", "--by", "set")[1]
    rows, a, b, change, _, fixed, broken = cells(text, "early\\x1b[2J")
    assert (rows, a, b, change, fixed, broken) == ("10", "0.200", "0.800", "+0.600", "8", "2")
    text = compare(capsys, folder / "eval0", folder / "eval1", "--by", "meta.skills")[1]
    assert [cells(text, label)[0] for label in ("count", "read", "(none)")] == ["16", "8", "8"]
    status, text = compare(capsys, folder / "eval0", folder / "eval1", "--by", "topic")
    assert status == 1 and "the column topic" in text


def edit_lines(change):
    def edit(copy):
        lines = change((copy / "completions.jsonl").read_text().splitlines())
        (copy / "completions.jsonl").write_text("\n".join(lines))

    return edit


def drop_a_control(copy):
    (copy / "summary.json").write_text((copy / "summary.json").read_text().replace('"picture_gain"', '"other"'))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_lines(lambda lines: [line.replace("Question 7?", "Other?") for line in lines]), "in their question"),
        (edit_lines(lambda lines: [line.replace('"solution": "2"', '"solution": "3"') for line in lines]), "gold"),
        (edit_lines(lambda lines: lines[:-1]), "does not hold every completion"),
        (edit_lines(lambda lines: [*lines[:-1], lines[-1][:30]]), "Cannot read line 24"),
        (edit_lines(lambda lines: [line.replace('"accuracy": 0.0', '"accuracy": NaN') for line in lines]), "is nan"),
        (lambda copy: (copy / "summary.json").unlink(), "has no summary.json"),
        (lambda copy: (copy / "summary.json").write_text("[]"), "is not as `vlm-grpo eval` wrote it"),
        (drop_a_control, "is not as `vlm-grpo eval` wrote it"),
        (lambda copy: (copy / "summary.json").write_text('{"version": 4}'), "Upgrade"),
        (lambda copy: shutil.copytree(FIRST_RELEASE, copy, dirs_exist_ok=True), "they have 24 and 4 rows"),
    ],
)
def test_folders_that_are_damaged_or_of_other_rows_are_refused(folder, tmp_path, capsys, damage, message):
    damage(copy := Path(shutil.copytree(folder / "eval1", tmp_path / "copy")))
    status, text = compare(capsys, folder / "eval0", copy)
    assert status == 1 and message in text


@pytest.mark.slow
def test_a_folder_of_each_release_compares_with_a_new_one_and_a_changed_image_is_noticed(folder, tmp_path, capsys):
    data, model = Path(write_rows(tmp_path, repeats=1)), folder / "1" / "parrot"
    data.write_text(json.dumps([row | {"topic": "sums"} for row in json.loads(data.read_text())]))
    evaluate(model, data, tmp_path / "new", max_completion_length=5, num_generations=3, temperature=0.1)
    status, text = compare(capsys, FIRST_RELEASE, tmp_path / "new", "--by", "topic")
    assert status == 0 and cells(text, "sums")[:4] == ["4", "0.250", "0.250", "+0.000"]
    assert (cells(text, "fixed"), cells(text, "broken")) == (["1"], ["1"])
    assert "max_completion_length (6 and 5), n (1 and 3)" in text
    status, text = compare(capsys, SECOND_RELEASE, tmp_path / "new")
    assert status == 0 and (cells(text, "fixed"), cells(text, "broken")) == (["1"], ["0"])

    tiny.noise_image(99, (56, 56)).save(tmp_path / "2_0.png")
    evaluate(model, data, tmp_path / "other")
    for earlier in (tmp_path / "new", SECOND_RELEASE):
        status, text = compare(capsys, earlier, tmp_path / "other")
        assert status == 1 and "Row 2 of" in text and "differ in their image" in text


@pytest.mark.slow
def test_a_model_that_only_learns_to_add_tags_gains_no_knowledge(folder, tmp_path, capsys):
    evaluate(parrot("qwen2_vl", tmp_path, ["The answer is 1."]), folder / "rows.json", tmp_path / "prose")
    text = compare(capsys, tmp_path / "prose", folder / "eval1")[1]
    assert cells(text, "B minus A")[0] == "+0.667" and cells(text, "no answer found") == ["100% to 0%"]
    assert "No clear gain in knowledge" in text and "+0.667 is format" in text and "B is better" not in text


def test_a_second_release_folder_has_its_prose_read_now(capsys):
    status, text = compare(capsys, SECOND_RELEASE, FIRST_RELEASE)
    assert status == 0 and cells(text, "accuracy with prose") == ["0.250 to 0.250"] and "+0.250 is format" in text


def test_in_version_1_a_column_named_control_is_a_column(tmp_path, capsys):
    edit_lines(lambda lines: [json.dumps(json.loads(line) | {"control": "lever"}) for line in lines])(
        copy := Path(shutil.copytree(FIRST_RELEASE, tmp_path / "copy"))
    )
    status, text = compare(capsys, copy, copy, "--by", "control")
    assert status == 0 and cells(text, "lever")[0] == "4"


def test_score_grades_the_completions_again_with_the_rows_columns(folder, tmp_path, capsys):
    rows = [{"problem": "Which?", "choices": ["1", "0"], "answer": letter} for letter in "AB"]
    (tmp_path / "choice.json").write_text(json.dumps(rows))
    evaluate(folder / "1" / "parrot", tmp_path / "choice.json", tmp_path / "out")
    capsys.readouterr()
    assert cli.main(["score", str(tmp_path / "out" / "completions.jsonl"), "--reward", "accuracy"]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0]
