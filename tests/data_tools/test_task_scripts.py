import re

import datasets
import pytest
from datasets import Dataset
from PIL import Image

from data_tools import char_count, clevr_count, geoqa, trance
from tests.data.samples import brief, jsonl, picture, read, shown
from vlm_grpo.data import PromptStyle, worked_answer
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.rewards import boxed_reward, format_reward, trance_reward


def scores(reward, examples):
    return set(reward(completions=list(map(worked_answer, examples)), solution=[row.solution for row in examples]))


def test_char_count_has_right_golds_and_worked_answers_that_earn_the_reward(tmp_path):
    for name in "ab":
        char_count.main(["--output_dir", str(tmp_path / name), "--train_size", "90", "--validation_size", "10"])
    train, held_out = read(tmp_path / "a", PromptStyle()), read(f"{tmp_path}/a@validation")
    assert (len(train), len(held_out), len({row.problem for row in train + held_out})) == (90, 10, 100)
    for row in train:
        letter, word = re.search(r"does (\w) occur in ([\w-]+)", row.problem).groups()
        assert (row.solution, shown(row)) == (str(word.count(letter)), [("user", row.problem)])
    assert scores(boxed_reward, train) == {1}
    assert brief(tmp_path / "a") == brief(tmp_path / "b")


def test_char_count_refuses_more_questions_than_exist(tmp_path):
    with pytest.raises(ConfigError, match="Raise --max_length"):
        char_count.main(["--output_dir", str(tmp_path / "a"), "--min_length", "1", "--max_length", "1"])


@pytest.mark.parametrize("cot", [None, "<think>It grew.</think><answer>change_size(0, large)</answer>"])
def test_trance_gives_both_stages_one_prompt_and_keeps_validation_out_of_them(tmp_path, cot):
    scenes = [[picture(tmp_path / "images" / f"{at}.png", colour=(at, 0, 0)).name] * 2 for at in range(8)]
    row = {"solution": "change_size(0, large)", "cot": cot}
    source = jsonl(tmp_path / "a.json", [row | {"image": scenes[at], "problem": f"Objects {at}"} for at in range(8)])
    flags = f"--image_root {tmp_path}/images --output_dir {tmp_path}/out --validation_size 2 --sft_size 3".split()
    trance.main(["--dataset_name", source, *flags])
    train, sft, held_out = (read(f"{tmp_path}/out@{split}") for split in ("train", "sft", "validation"))
    assert (len(train), len(sft), len(held_out)) == (6, 3, 2)
    assert {row.problem for row in sft} < {row.problem for row in train} - {row.problem for row in held_out}
    assert re.fullmatch(r"(?s)@@The first image.*behind_right\n\nObjects \d", shown(sft[0])[0][1])
    assert scores(trance_reward, sft) == scores(format_reward, sft) == {1}
    assert ("It grew." in worked_answer(sft[0])) == bool(cot)


def test_trance_refuses_other_data(tmp_path):
    source = jsonl(tmp_path / "a.json", [{"problem": f"Q{at}", "solution": "1"} for at in range(3)])
    with pytest.raises(DataError, match="it has 0 images"):
        trance.main(["--dataset_name", source, "--output_dir", str(tmp_path / "out")])


@pytest.mark.parametrize(("tool", "sizes", "grader"), [(geoqa, (5, 2), "math"), (clevr_count, (4, 1), "count")])
def test_a_hub_task_gets_its_splits_and_its_grader(tmp_path, monkeypatch, tool, sizes, grader):
    def hub(name, config, split):
        assert name == tool.SOURCE
        images = [Image.new("RGB", (4, 4), at) for at in range({"train": 5, "test": 2}[split])]
        return Dataset.from_list([{"image": it, "problem": split, "solution": "<answer> 3 </answer>"} for it in images])

    monkeypatch.setattr(datasets, "load_dataset", hub)
    tool.main(["--output_dir", str(tmp_path)])
    train, held_out = read(tmp_path), read(f"{tmp_path}@validation")
    assert (len(train), len(held_out)) == sizes
    assert {(row.solution, row.columns["grader"], len(row.images)) for row in train + held_out} == {("3", grader, 1)}
