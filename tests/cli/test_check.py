import json
import re
from contextlib import nullcontext

import pytest
from PIL import Image

from tests.data.samples import jsonl, picture, questions, read, samples, truncated_jpeg
from vlm_grpo.cli import main
from vlm_grpo.data import DataArguments, Examples, load_rows
from vlm_grpo.errors import DataError
from vlm_grpo.rewards import RewardFlags, Scorer, accuracy_reward


@pytest.fixture
def check(capsys):
    def check(*flags):
        status = main(["check", "--dataset_name", *map(str, flags)])
        return status, *capsys.readouterr()

    return check


@pytest.mark.parametrize(("source", "expected"), samples(good=True))
def test_a_good_sample_gives_its_rows_and_no_fault(check, source, expected):
    status, out, _ = check(source, "--rows")
    rows = [json.loads(line) for line in out.splitlines()]
    prompts = [row.pop("prompt") for row in rows]
    assert (status, rows) == (0, expected.get("rows", rows))
    for prompt, words in zip(prompts, expected.get("prompts_mention", [[]] * len(rows)), strict=True):
        assert all(word in prompt for word in words)
    for key, reward in {"rewards": 1, "no_rewards": 0}.items():
        for example, answers in zip(read(source), expected.get(key, [[]] * len(rows)), strict=True):
            for answer in answers:
                columns = {name: [value] for name, value in example.columns.items()}
                assert accuracy_reward(completions=[f"<answer>{answer}</answer>"], **columns) == [reward]


@pytest.mark.parametrize(("source", "expected"), samples(good=False))
def test_a_faulty_sample_names_its_fault(check, source, expected):
    status, _, err = check(source, "--rows")
    assert status == 1 and all(re.search(words, err) for words in expected["error_mentions"])


def test_all_faults_are_reported_at_once(check, tmp_path):
    Image.open(picture(tmp_path / "a.png")).save(tmp_path / "copy.bmp")
    picture(tmp_path / "other.png", colour="blue")
    truncated_jpeg(tmp_path / "cut.jpg")
    rows = [
        {"image": "a.png", "problem": "How many?", "solution": "2"},
        {"image": "other.png", "problem": "How many?", "solution": "2"},
        {"images": ["gone.png", "cut.jpg"], "problem": "<image>Q", "solution": "1"},
        {"image": "a.png", "problem": "Colour?", "solution": "red"},
    ]
    held_out = jsonl(tmp_path / "val.jsonl", [{"image": "copy.bmp", "question": "how  many?", "answer": 2}])
    status, out, _ = check(
        jsonl(tmp_path / "t.jsonl", rows), "--eval_dataset_name", held_out, "--reward_funcs", "count"
    )
    assert status == 1 and "3 faults found" in out
    assert re.search(r"Row 2 of .*t.jsonl.*1 <image> marker.*gone.png.*cut.jpg", out)
    assert re.search(r"Row 3 of .*`count` can read no gold in 'red'", out)
    assert re.search(r"Row 0 of .*t.jsonl.*same question and images as Row 0 of .*val.jsonl", out)
    assert "Commonest answer: '2', 66.7%" in out


def test_rows_that_would_be_skipped_are_listed_and_pass(check, tmp_path):
    status, out, _ = check(jsonl(tmp_path / "t.jsonl", questions("1", "")), "--skip_bad_rows")
    assert status == 0 and re.search("Row 1 of .*gold answer is empty", out)


def test_a_misspelt_reward_is_refused(check, tmp_path):
    status, _, err = check(jsonl(tmp_path / "t.jsonl", questions("1")), "--reward_funcs", "maths")
    assert status == 1 and "no reward named 'maths'" in err


@pytest.mark.slow
def test_a_model_adds_lengths_and_the_rows_over_the_limit(check, tmp_path, tiny_model):
    picture(tmp_path / "big.png", (560, 560))
    path = jsonl(tmp_path / "t.jsonl", [*questions("1"), {"image": "big.png", "problem": "Q", "solution": "2"}])
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"model_name_or_path: {tiny_model()}\nmax_prompt_length: 200\nquestion_template: ''\nbeta: 0\n")
    status, out, _ = check(path, "--config", recipe)
    assert status == 1 and re.search(r"Row 1 of .*400 of them image tokens, over max_prompt_length=200", out)
    assert "    | <|im_start|>user\n    | Question 1<|im_end|>\n    | <|im_start|>assistant\n" in out
    assert "least 29," in out  # a token a byte: 3 special ones, and "user\nQuestion 1\nassistant\n"
    assert check(path, "--config", recipe, "--max_pixels", 28 * 28 * 16)[0] == 0


def test_it_shows_the_columns_the_graders_and_a_prompt(check, tmp_path):
    picture(tmp_path / "a.png")
    path = tmp_path / "t.csv"
    path.write_text("Image,Question,A,B,Answer,hint,id\na.png,How many?,,,3,,1\na.png,Colour?,red,blue,B,Look up.,2\n")
    status, out, _ = check(path)
    assert status == 0 and re.search(r"question: +Question\n +images: +Image\n +options: +A, B\n +gold: +Answer\n", out)
    assert re.search(r"other: +hint, id\n", out) and "Graded by `choice`: 1 row, with golds such as 'B'" in out
    assert "    | user: <image>Look up.\n    | Colour?\n    | A. red\n    | B. blue\n    | Reason first" in out
    assert "leaves out" not in out and "leaves out `hint`" in check(path, "--show_context", "false")[1]
    flags = "--question_template", "{column:hint} {question}", "--show_options", "false", "--system_prompt", "Hi."
    _, out, err = check(path, "--rows", *flags)
    assert json.loads(out.splitlines()[1])["prompt"] == "Hi.\nLook up. Colour?"
    assert "leaves out `choices`" in err and "leaves out `hint`" not in err


def test_golds_that_will_not_grade_as_meant_are_faults_until_a_flag_explains_them(check, tmp_path):
    picture(tmp_path / "a.png", (80, 60))
    rows = [*questions("12,5"), {"image": "a.png", "problem": "Where is it?", "solution": [75, 167, 275, 433]}]
    status, out, _ = check(jsonl(tmp_path / "t.jsonl", rows))
    assert status == 1 and re.search(r"(?s)Row 0 [^\n]*'12,5'.*Row 1 [^\n]*80 x 60", out)
    assert check(jsonl(tmp_path / "box.jsonl", rows[1:]), "--gold_box_convention", "thousandths")[0] == 0


@pytest.mark.parametrize("flags", [[], ["--rows"]])
def test_escape_sequences_do_not_reach_the_terminal(check, tmp_path, flags):
    erase = "\x1b[2J\x9b"
    rows = [{"problem": erase, "solution": "1", erase: 1}, {"problem": "Q", "solution": "1", "image": f"{erase}.png"}]
    shown = "".join(check(jsonl(tmp_path / "t.jsonl", rows), *flags)[1:])
    assert shown.count(r"\x1b[2J") >= 3 and not set(shown) & {"\x1b", "\x9b"}


def test_a_letter_that_names_no_option_is_a_fault(check, tmp_path):
    (tmp_path / "t.csv").write_text("question,A,B,C,answer\nQ,x,y,,C\nR,x,,z,B\nS,x,y,z,C\n")
    status, out, _ = check(tmp_path / "t.csv")
    assert status == 1 and "2 faults found" in out


@pytest.mark.slow
def test_a_prompt_is_measured_with_its_tools(check, tmp_path, tiny_model):
    picture(tmp_path / "a.png", (56, 56))
    path = jsonl(tmp_path / "t.jsonl", [{"image": "a.png", "problem": "Q", "solution": "1"}])
    flags = path, "--model_name_or_path", tiny_model(), "--max_prompt_length", "300"
    assert check(*flags)[0] == 0
    status, out, _ = check(*flags, "--environment", "zoom")
    assert status == 1 and "over max_prompt_length=300" in out


@pytest.fixture
def faults(check, tmp_path):
    """What `check` says of a sheet's rows. A run must be refused exactly if it says anything."""

    def faults(text, reward="accuracy", **flags):
        picture(tmp_path / "a.png", (80, 60))
        (path := tmp_path / "t.csv").write_text(text)
        named = [word for name, value in flags.items() for word in (f"--{name}", value)]
        status, out, err = check(path, "--reward_funcs", reward, *named)
        found = re.findall(r"(?m)(?:^  |error: )(Row .*)", out + err)
        assert status == bool(found)
        data = {name: flags.pop(name) for name in list(flags) if hasattr(DataArguments, name)}
        with pytest.raises(DataError, match=re.escape(found[0].partition(": ")[2])) if found else nullcontext():
            Scorer([reward], flags=RewardFlags(**flags)).check_golds(Examples(load_rows(path, **data)))
        return "\n".join(found)

    return faults


def sheet(*golds, column="answer", question="Q"):
    cells = (gold.replace('"', '""') for gold in golds)
    return f"image,question,{column}\n" + "".join(f'a.png,{question},"{cell}"\n' for cell in cells)


@pytest.mark.parametrize("reward", ["accuracy", "anls"])
def test_a_list_of_texts_as_the_gold_names_the_flag_that_accepts_each(faults, reward):
    text = sheet('["NYC", "New York"]', "['a', 'b', 'c']", '["one"]')
    assert re.search("Row 0 .*--answers_column answer.* in 2 rows", faults(text, reward))
    assert not faults(text, reward, answers_column="answer")


def test_plain_golds_are_no_fault(faults):
    long = "The man on the left is holding a red umbrella because it has started to rain"
    assert not faults(sheet("(1, 2)", "1,000,000,000", "[2018, 2019]", '{"bbox_2d": [1, 1, 9, 9]}', "red, blue", long))


def test_labels_that_are_not_read_or_are_numbers_are_refused(faults):
    gold = '[{"bbox": [1, 1, 9, 9], "kind": "dog"}]'
    assert "Not read: kind" in faults(sheet(gold), "detection")
    assert "numbers as labels" in faults(sheet(gold.replace('"kind": "dog"', '"category_id": 3')), "detection")
    assert not faults(sheet(gold.replace("kind", "label"), '[{"bbox": [1, 1, 9, 9]}]', "[]"), "detection")


def test_options_need_a_reward_that_reads_them(faults):
    text = "question,options,answer\nQ,red|blue,blue\n"
    assert re.search("`relaxed`, which does not read the row's options.*`choice`", faults(text, "relaxed"))
    assert not faults(text) and not faults(text, "choice")


@pytest.mark.parametrize("name", ["chart.svg", "chart.PDF", "IMG_1.heic"])
def test_a_picture_of_a_kind_that_is_not_read_does_not_train_as_text(faults, name):
    assert "--image_column Abb" in faults(text := f"Abb,question,answer\n{name},Q,1\n")
    assert not faults(text, image_column="none")
    assert not faults(f"image,source,question,answer\na.png,{name},Q,1\n")


def test_a_run_is_refused_for_the_golds_that_check_lists(faults):
    found = faults(sheet("12,5", "1,234", "$5", "1234.5", "42%", "2018, 2019"), "relaxed")
    assert re.findall(r"Row (\d)", found) == ["0", "1", "2"]


def test_a_doubt_is_settled_by_either_flag_and_is_not_skipped(faults):
    for text in (sheet('["NYC", "New York"]', "Rome"), sheet("NYC|New York", "Rome")):
        assert re.search("--answers_column answer.*--golds_as_written", faults(text, skip_bad_rows="true"))
        assert not faults(text, answers_column="answer") and not faults(text, golds_as_written="true")
    assert not faults(sheet("|x|", "P(A|B)", "3 or 4"))


def test_numbers_that_may_be_boxes_or_lists_name_both_rewards(faults):
    text = sheet("[10, 20, 30, 40]", "[30, 30, 20, 20]")
    assert re.search("may be a box.*`iou`.*`math`", faults(text))
    assert not faults(text, "math") and not faults(text, gold_box_format="xywh")


def test_bad_golds_can_be_skipped_unless_most_boxes_miss_their_images(tmp_path):
    def bad(outside):
        golds = ["[100, 50, 900, 700]"] * outside + ["[10, 5, 70, 50]"] * (20 - outside)
        (tmp_path / "t.csv").write_text(sheet(*golds))
        return list(Scorer(["iou"]).check_golds(Examples(load_rows(tmp_path / "t.csv")), skip=True).bad)

    picture(tmp_path / "a.png", (80, 60))
    assert bad(2) == [0, 1]
    with pytest.raises(DataError, match="Most golds do not fit.*--gold_box_convention"):
        bad(15)


def test_a_forgotten_path_is_a_fault_and_a_null_is_a_text_row(faults, tmp_path):
    assert re.fullmatch("Row 1 .*the column image is empty.*", faults(sheet("1") + ",R,2\n"))
    assert "column id is empty" in faults("id,question,answer\na,Q,1\n,R,2\n", image_pattern="{id}.png")
    assert not faults(sheet("1") + "[],R,2\n")
    rows = [{"image": image, "question": "Q", "answer": "A"} for image in ("a.png", None, "")]
    assert len(load_rows(jsonl(tmp_path / "t.jsonl", rows), skip_bad_rows=True)) == 2


def test_check_shows_what_an_ambiguous_gold_was_taken_for(check, tmp_path):
    out = check(jsonl(tmp_path / "t.jsonl", questions("2019", "2\\pi", "007", "x^2")))[1]
    assert "Graded by `math`, as numbers: 1 row, with golds such as '2019'" in out and "as padded numbers" in out
    assert "Graded by `label`, as years" in check(jsonl(tmp_path / "t.jsonl", questions("2019", "Spain", "4")))[1]


def test_each_task_of_a_recipe_is_checked_with_its_own_flags(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "colours.jsonl", questions("red"))
    jsonl(tmp_path / "held.jsonl", questions("blue"))
    (tmp_path / "sums.csv").write_text("ask,want\n1 + 1?,2\n")
    recipe = """
eval_dataset_name: held.jsonl
tasks:
  - {name: colours, dataset_name: colours.jsonl, reward_funcs: %s}
  - name: sums
    dataset_name: sums.csv
    problem_column: ask
    solution_column: want
    question_template: Add {question}
"""
    for reward, status in (("text", 0), ("count", 1)):
        (tmp_path / "recipe.yaml").write_text(recipe % reward)
        assert main(["check", "--config", "recipe.yaml"]) == status
        colours, sums, held = re.split("(?m)^== ", capsys.readouterr().out)[1:]
        assert colours.startswith("Task colours") and ("`count` can read no gold in 'red'" in colours) == status
        assert sums.startswith("Task sums") and "user: Add 1 + 1?" in sums and "No faults" in sums
        assert "Validation set held: 1 row" in held
    assert main(["check", "--config", "recipe.yaml", "--rows"]) == 1
    assert [json.loads(line)["solution"] for line in capsys.readouterr().out.splitlines()] == ["red", "2"]
    for command in (["check", "--dataset_name", "held.jsonl"], ["score", "held.jsonl"]):
        assert main([*command, "--config", "recipe.yaml"]) == 1 and "tasks" in capsys.readouterr().err
