"""The benchmarks of learning: their tasks' answers, their search, and a run of each with a tiny model."""

import csv
import math
import random

import numpy as np
import pytest
from PIL import Image

from benchmarks import bar_charts, distillation, drawn, learning
from benchmarks.workloads import TINY
from vlm_grpo.demo.shapes import COLORS


def test_the_answer_to_a_chart_is_the_colour_with_the_fewest_pixels(tmp_path):
    bar_charts.write_sheet(tmp_path / "bars", rows=12, seed=0)
    for row in csv.DictReader((tmp_path / "bars/questions.csv").read_text().splitlines()):
        pixels = np.array(Image.open(tmp_path / "bars" / row["image"]))
        areas = {name: area for name, color in COLORS.items() if (area := (pixels == color).all(-1).sum())}
        assert len(areas) == 4 and row["answer"] == min(areas, key=areas.get)


def test_the_drawn_answers_follow_from_their_scenes():
    for index in range(24):
        scene, question, answer = drawn.mixed(index, random.Random(index))
        asked = [shape for shape in scene if shape.kind in question or "shapes" in question]
        assert answer == (scene[0].color if "color" in question else str(len(asked)))
        scene, question, answer = drawn.hinted(index, random.Random(index))
        assert answer == str(len(scene)) and answer in question


def test_the_search_takes_the_fewest_updates_and_gives_no_rate_more_than_the_best(tmp_path, monkeypatch):
    needed, given = dict(zip(learning.RATES, (10, 6, 8), strict=True)), []

    def curve(*_, learning_rate, max_steps, **__):
        given.append(max_steps)
        return [learning.Point(min(needed[learning_rate], max_steps), 1.0, float(needed[learning_rate] <= max_steps))]

    monkeypatch.setattr(runs := learning.Runs(tmp_path), "curve", curve)
    assert learning.best_rate(runs, "grpo") == learning.RATES[1] and given == [learning.MOST_UPDATES, 10, 6]


@pytest.mark.slow
def test_a_run_that_misses_its_target_has_no_time_and_is_made_once(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "HELD_OUT", 4)
    monkeypatch.setitem(learning.TRAINING_ROWS, "shapes", 8)
    runs = learning.Runs(tmp_path, tiny_model("smolvlm"))
    assert runs.reached("grpo", 1e-5, "shapes", 0, most=4).seconds == math.inf
    monkeypatch.delattr(learning, "VLMGRPOTrainer")
    assert [point.updates for point in runs.curve("grpo-1e-05", "shapes", 0)] == [0, 4]


@pytest.mark.slow
def test_both_distillation_trainers_make_their_update(tiny_model, capsys):
    distillation.compare(tiny_model(), TINY, repeats=1)
    assert "×" in capsys.readouterr().out
