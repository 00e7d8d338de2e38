import json
import math
import random
import sys

import numpy as np
import pytest
import torch

from tests.evaluation.on_ranks import run
from tests.launching import Launch
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.evaluation.sets import validation_sets

pytestmark = pytest.mark.slow


def test_results_depend_on_the_seed_and_not_on_the_batch(tiny_model):
    folder = tiny_model("text")
    one, whole, other = run(folder), run(folder, batch_prompts=9), run(folder, seed=1)
    assert one.rows == whole.rows != other.rows
    assert [group.example.index for group in one.groups] == [0, 1, 2, 3, 4]
    assert all(len(set(group.texts)) == 2 for group in one.groups[:2])  # the set's n and temperature, not training's


def test_every_rank_counts_each_row_once_and_hears_of_a_failure_on_one(tiny_model, tmp_path):
    command = [sys.executable, "-m", "tests.evaluation.on_ranks", tiny_model("text"), tmp_path / "store"]
    with Launch(command, tmp_path / "log") as ranks:
        ranks.succeed(240)
    reports = json.loads(next(line for line in ranks.output.splitlines() if line.startswith("[{")))
    alone = run(tiny_model("text")).metrics
    assert alone["rows"] == 5
    assert [report["metrics"] for report in reports] == [alone] * 3
    assert [report["groups"] for report in reports] == [2, 2, 1]
    assert all("Row 4" in report["failure"] for report in reports)


def test_a_reward_that_draws_random_numbers_leaves_trainings_state_alone(tiny_model):
    def draw():
        return random.random() + np.random.rand() + torch.rand(()).item()

    def draw_after(work):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        work()
        return draw()

    folder = tiny_model("text")
    validated = draw_after(lambda: run(folder, lambda completions, **_: [draw() for _ in completions]))
    assert validated == draw_after(lambda: None)


def test_the_figures_of_a_worked_example(tiny_model):
    by_row = [[1, 1, 1, 1], [1, 0, 0, 0], [0.5, 0.5, None, 0], [None] * 4, [0, 0, 0, 0]]
    metrics = run(tiny_model("text"), lambda solution, **_: by_row[int(solution[0])], n=4).metrics
    expected = {"mean": 1.5 / 4, "pass@1": 1.25 / 4, "pass@2": 1.5 / 4, "pass@4": 0.5, "worst@2": 0.25}
    expected |= {"rows": 5, "ungraded_rows": 1, "completions/mean_length": 4, "completions/clipped_ratio": 1}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_with_no_gradable_row_the_figures_are_nan_and_keep_their_names(tiny_model):
    def varied(completions, **_):
        return [None] * len(completions)

    metrics = run(tiny_model("text"), varied).metrics
    assert math.isnan(metrics["mean"]) and metrics.keys() == run(tiny_model("text")).metrics.keys()


def test_each_set_takes_the_defaults_that_it_does_not_override():
    aime, other = validation_sets({"aime": [0], "other": [0]}, 1, 0.0, 1.0, {"aime": {"n": 16, "temperature": 0.7}})
    assert [(vset.n, vset.temperature, vset.top_p) for vset in (aime, other)] == [(16, 0.7, 1), (1, 0, 1)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"amie": {}}, "'amie', but the validation sets are: aime"),
        ({"aime": {"top_k": 3}}, "top_k"),
        ({"aime": 16}, "a mapping"),
        ({"aime": {"n": 1.5}}, "n must be"),
        ({"aime": {"temperature": "hot"}}, "temperature must be"),
        ({"aime": {"top_p": 0}}, "top_p must be"),
        ({"aime": {"n": 4, "temperature": 0}}, "would be equal"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        validation_sets({"aime": [0]}, 1, 1.0, 1.0, overrides)


def test_an_empty_set_is_refused():
    with pytest.raises(DataError, match="'aime' has no rows"):
        validation_sets({"aime": []}, 1, 1.0, 1.0, None)
