import csv
import math
import random
from pathlib import Path
from statistics import fmean

import pytest

from vlm_grpo.runlog.health import HealthMonitor

REFERENCE = Path(__file__).parents[3] / "shared" / "reference"
HEALTHY = {
    "kl": 0.02,
    "grad_norm": 1.5,
    "frac_reward_zero_std": 0.3,
    "completions/clipped_ratio": 0.05,
    "rollout/accuracy": 0.4,
    "rollout/top_answer_share": 0.3,
    "rollout/top_gold_share": 0.3,
    "rollout/logp_gap": 0.008,
    "update/skipped": 0,
}


def replay(rows, logging_steps=1):
    """The warnings by code, for rows of one step each that are averaged and logged as the trainer would."""
    monitor, warnings = HealthMonitor(), []
    for step in range(logging_steps, len(rows) + 1, logging_steps):
        window = rows[step - logging_steps : step]
        warnings += monitor.observe(step, {key: fmean(row[key] for row in window) for key in window[0]})
    by_code = {warning.code: warning for warning in warnings}
    assert len(by_code) == len(warnings), "a warning was given twice"
    return by_code


def reference_curve(name):
    path = REFERENCE / f"curve_{name}.csv"
    if not path.exists():
        pytest.skip("the reference curves are not part of the project")
    with path.open() as file:
        rows = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]
    for row in rows:
        row["reward"] = row["accuracy_reward"] + row.get("format_reward", 0)
        row["completions/clipped_ratio"] = row.get("truncated_share", math.nan)
    return rows


def learning_run(fault=None, start=60):
    return [{**HEALTHY, "reward": step / 200, **(fault if fault and step >= start else {})} for step in range(1, 121)]


@pytest.mark.parametrize("logging_steps", [1, 10])
class TestReferenceCurves:
    def test_trance_gets_a_kl_warning_by_step_450_and_is_seen_to_learn(self, logging_steps):
        warnings = replay(reference_curve("trance"), logging_steps)
        assert 340 <= warnings["kl_spike"].step <= 450
        assert warnings.keys() == {"kl_spike", "gradient_spike"}

    def test_stalled_char_count_gets_a_no_learning_warning_by_step_50(self, logging_steps):
        assert replay(reference_curve("char_count_stalled"), logging_steps)["no_learning"].step <= 50

    def test_learning_char_count_is_told_only_that_its_completions_are_cut_off(self, logging_steps):
        assert replay(reference_curve("char_count_learning"), logging_steps).keys() == {"cut_off"}


@pytest.mark.parametrize("logging_steps", [1, 10])
@pytest.mark.parametrize(
    ("code", "fault", "advice"),
    [
        ("kl_spike", {"kl": 8.0}, "--beta"),
        ("kl_spike", {"kl": 0.6}, "--beta"),
        ("gradient_spike", {"grad_norm": 400.0}, "--learning_rate"),
        ("equal_rewards", {"frac_reward_zero_std": 0.9, "rollout/accuracy": 0.02}, "easier rows"),
        ("equal_rewards", {"frac_reward_zero_std": 0.9, "rollout/accuracy": 0.98}, "harder"),
        ("no_gradient", {"grad_norm": 0.0}, "--right_threshold"),
        ("cut_off", {"completions/clipped_ratio": 0.8}, "--max_completion_length"),
        ("collapse", {"rollout/top_answer_share": 0.97}, "earlier checkpoint"),
        ("logp_gap", {"rollout/logp_gap": 0.04}, "dtype"),
        ("skipped_update", {"update/skipped": 1}, "bf16"),
    ],
)
def test_a_lasting_fault_gets_its_own_warning_once_and_soon(code, fault, advice, logging_steps):
    warnings = replay(learning_run(fault), logging_steps)
    assert warnings.keys() == {code}
    assert 60 <= warnings[code].step <= 80
    assert advice in warnings[code].advice


def test_a_failing_judge_is_named_and_its_groups_are_not_called_solved():
    judge = {"grading/judge/failures": 30, "grading/judge/requests": 30, "grading/judge/cache_hits": 2}
    fault = judge | {"frac_reward_zero_std": 0.95, "rollout/accuracy": 1.0, "grad_norm": 0.0}
    assert replay(learning_run(fault, start=1)).keys() == {"failing_judge"}


def test_a_reward_that_is_always_0_is_named_unless_it_is_a_penalty():
    (warning,) = replay(learning_run({"rewards/format/mean": 0, "rewards/overlong/mean": 0}, start=1)).values()
    assert (warning.step, warning.problem[:26]) == (10, "The reward format has been")


@pytest.mark.parametrize(("rows", "last", "is_told"), [(20, 0.2, True), (20, 0.5, False), (500, 0.5, True)])
def test_a_fall_in_validation_is_reported_if_it_is_no_noise(rows, last, is_told):
    scores = [{"eval_val/mean": score, "eval_val/rows": rows} for score in (0.6, 0.7, last)]
    assert ("validation_fell" in replay(scores)) == is_told


@pytest.mark.parametrize(
    ("logged", "has_own_loss"),
    [({"reward": math.nan}, False), ({"reward": 0.1, "teacher/kl": 1}, False), ({"reward": 0.1}, True)],
)
def test_equal_rewards_are_no_fault_where_something_else_teaches(logged, has_own_loss):
    monitor = HealthMonitor(has_own_loss)
    assert not any(monitor.observe(step, HEALTHY | logged | {"frac_reward_zero_std": 1}) for step in range(1, 99))


def test_a_gap_that_is_wide_from_the_start_is_reported():
    assert replay(learning_run({"rollout/logp_gap": 0.3}, start=1))["logp_gap"].step == 5


def test_one_answer_is_no_collapse_where_the_golds_are_as_lopsided():
    assert not replay(learning_run({"rollout/top_answer_share": 0.95, "rollout/top_gold_share": 0.9}))


def test_a_gap_that_grows_within_rounding_error_is_not_reported():
    assert not replay([{"rollout/logp_gap": 1e-7 * step} for step in range(1, 200)])


def test_a_gradient_after_many_empty_ones_is_no_spike():
    assert not replay([{"grad_norm": 1.0 if step % 5 == 0 else 0.0} for step in range(200)])


def test_a_reward_that_rises_at_once_and_levels_off_has_learnt():
    assert not replay([{"reward": min(0.8, step / 10)} for step in range(600)])


def test_a_solved_task_is_not_called_a_stall():
    assert not replay([{"reward": 1.0, "rollout/accuracy": 1.0}] * 100)


@pytest.mark.parametrize("level", [0.0, 1.0, -3.0, 50.0])
def test_a_constant_reward_is_a_stall_at_any_level(level):
    assert replay([{"reward": level, "rollout/accuracy": level / 2}] * 100)["no_learning"].step == 40


def test_noisy_runs_are_told_apart():
    def stalls(slope, seed):
        noise = random.Random(seed)
        return "no_learning" in replay([{"reward": 0.3 + slope * step + noise.gauss(0, 0.1)} for step in range(300)])

    assert sum(stalls(0, seed) for seed in range(20)) >= 19
    assert sum(stalls(0.002, seed) for seed in range(20)) <= 2


@pytest.mark.parametrize("value", [None, math.nan, math.inf, "text"])
def test_values_that_are_not_finite_numbers_are_passed_over(value):
    monitor = HealthMonitor()
    assert not any(monitor.observe(step, dict.fromkeys([*HEALTHY, "reward"], value)) for step in range(1, 60))


@pytest.mark.parametrize(
    ("trainer", "engine", "engines", "advice"),
    [
        (0.6, 0.1, 1, "RANKS=5 and --vllm_data_parallel_size 3"),  # 2.1 GPU-steps to train, 0.9 to sample
        (0.0, 0.8, 4, "RANKS=6 and --vllm_data_parallel_size 2"),  # 3.6 and 0.8
        (0.1, 0.1, 2, None),
        (0.0, 0.9, 1, None),  # there is no GPU to take from the engine
    ],
)
def test_a_faster_split_is_named_only_if_there_is_one(trainer, engine, engines, advice):
    waiting = {"perf/trainer_wait_share": trainer, "perf/engine_wait_share": engine, "time/sync": 0.1, "step_time": 1}
    waiting |= {"split/ranks": 8 - engines, "split/engines": engines, "split/engine_size": 1}
    warnings = replay(learning_run(waiting, start=1))
    assert advice in warnings["faster_split"].advice if advice else not warnings
