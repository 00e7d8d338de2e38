from collections import Counter

import numpy as np
import pytest
from PIL import ImageDraw

from data_tools.shapes import main
from vlm_grpo.data import DataArguments, Examples, load_eval_sets, load_train_set, worked_answer
from vlm_grpo.errors import DataError
from vlm_grpo.rewards import find_answer, format_reward


def drawn(folder, seed=0):
    main(["--output_dir", str(folder), "--train_size", "24", "--validation_size", "8", "--seed", str(seed)])
    args = DataArguments([folder], eval_dataset_name=[f"held_out={folder}"])
    return list(Examples(load_train_set(args))), list(Examples(load_eval_sets(args)["held_out"]))


def blobs(image):
    ink = image.convert("L").point(lambda value: 255 * (value < 230))
    count = 0
    while len(inked := np.argwhere(np.asarray(ink))):
        ImageDraw.floodfill(ink, (int(inked[0][1]), int(inked[0][0])), 0)
        count += 1
    return count


def pixels(examples):
    return [example.images[0].tobytes() for example in examples]


def test_the_gold_is_the_number_of_separate_shapes_in_the_picture(tmp_path):
    train, _ = drawn(tmp_path / "shapes")
    assert [str(blobs(example.images[0])) for example in train] == [example.solution for example in train]


def test_only_the_picture_tells_the_answer(tmp_path):
    train, held_out = drawn(tmp_path / "shapes")
    assert len({example.problem for example in train + held_out}) == 1
    assert Counter(example.solution for example in held_out) == dict.fromkeys("1234", 2)
    assert len(set(pixels(train + held_out))) == 32


def test_worked_answers_have_the_default_format_and_end_in_the_gold(tmp_path):
    for example in drawn(tmp_path / "shapes")[1]:
        assert find_answer(worked_answer(example)) == example.solution
        assert format_reward(completions=[worked_answer(example)]) == [1.0]


def test_the_seed_decides_the_pictures(tmp_path):
    first, again, other = (pixels(drawn(tmp_path / name, seed)[0]) for name, seed in [("a", 1), ("b", 1), ("c", 2)])
    assert first == again
    assert not set(first) & set(other)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "train.jsonl").write_text("mine")
    with pytest.raises(DataError, match="already exists"):
        drawn(tmp_path)
    assert (tmp_path / "train.jsonl").read_text() == "mine"
