"""Reads a run's metrics as they arrive, and says in plain words what is wrong and what to try.

Windows are counted in steps, not in log lines, so the checks mean the same at any `logging_steps`.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping
from numbers import Real
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from vlm_grpo.planning.split import Split, fastest_split
from vlm_grpo.runlog.events import validation_scores

KL_CEILING = 1.0
KL_JUMP_FLOOR, KL_JUMP = 0.5, 3
GRADIENT_JUMP = 20
STALL_STEPS = range(40, 501)  # later on, a level reward is a run that has converged
STALL_GAIN = 0.05
EQUAL_SHARE = 0.6
CUT_OFF_SHARE = 0.5
COLLAPSE_SHARE, COLLAPSE_MARGIN = 0.8, 0.2
FALL, FALL_ERRORS = 0.1, 2.5  # of validation accuracy: the least, and in standard errors
FAILED_SHARE = 0.1
GAP_CEILING = 0.1
GAP_GROWTH_FLOOR, GAP_GROWTH = 0.02, 3
CUT_OFF_STEPS, GAP_STEPS, RECENT_STEPS = 10, 5, 20
SPLIT_STEPS = 30  # the first steps, in which the engine starts and fills, are left out
USUAL_VALUES, STALL_VALUES = 5, 4  # the fewest logged values that give a median, or two halves with a spread
NEEDS = {  # by metric: what its check looks for, and how many steps and logged values it takes
    "grad_norm": ("gradient spikes", 0, USUAL_VALUES + 1),
    "rollout/logp_gap": ("a gap between the engine and the trainer", GAP_STEPS, 1),
    "completions/clipped_ratio": ("cut-off completions", CUT_OFF_STEPS, 1),
    "frac_reward_zero_std": ("groups with equal rewards", RECENT_STEPS, 1),
    "rollout/top_answer_share": ("a collapse to one answer", RECENT_STEPS, 1),
    "reward": ("a reward that does not rise", STALL_STEPS.start, STALL_VALUES),
}


class HealthWarning(NamedTuple):
    step: int
    code: str
    problem: str
    advice: str


class Series(NamedTuple):
    steps: list[int]
    values: list[float]


class History:
    """Every finite value logged so far, by key."""

    def __init__(self, has_own_loss: bool = False) -> None:
        self.step, self._has_own_loss = 0, has_own_loss
        self.series: dict[str, Series] = {}

    def add(self, step: int, metrics: Mapping[str, object]) -> None:
        self.step = step
        for key, value in metrics.items():
            if isinstance(value, Real) and math.isfinite(value):
                steps, values = self.series.setdefault(key, Series([], []))
                steps.append(step)
                values.append(float(value))

    @property
    def learns_from_rewards(self) -> bool:
        """And from nothing else, so that rewards which are equal or level mean that it learns nothing."""
        return "reward" in self.series and not (self._has_own_loss or "teacher/kl" in self.series)

    def between(self, key: str, after: int, until: int) -> list[float]:
        steps, values = self.series.get(key, ([], []))
        return values[bisect_right(steps, after) : bisect_right(steps, until)]

    def mean(self, key: str, steps: int = 1) -> float:
        """Over the last steps. NaN, which passes no threshold, if the run is shorter or does not log the key."""
        values = self.between(key, self.step - steps, self.step)
        return fmean(values) if values and self.step >= steps else math.nan

    def usual(self, key: str) -> float:
        """The median of the 100 steps before this one. Zeros, from updates with no signal, do not count."""
        values = [value for value in self.between(key, self.step - 101, self.step - 1) if value > 0]
        return median(values) if len(values) >= USUAL_VALUES else math.nan

    def opening(self, key: str) -> float:
        """The mean of the first ten steps that logged the key."""
        steps, _ = self.series.get(key, ([], []))
        return fmean(self.between(key, steps[0] - 1, steps[0] + 9)) if steps else math.nan


Finding = tuple[str, str] | None  # the problem and the advice


def kl_spike(history: History) -> Finding:
    kl, usual = history.mean("kl"), history.usual("kl")
    if not (kl > KL_CEILING or (kl > KL_JUMP_FLOOR and kl > KL_JUMP * usual)):
        return None
    before = "" if math.isnan(usual) else f", from a usual {usual:.2g}"
    return (
        f"The KL divergence from the reference model has reached {kl:.2g}{before}.",
        "The run may go on learning, so read some completions and check validation. If they get worse, resume from "
        "an earlier checkpoint with a lower --learning_rate or a higher --beta.",
    )


def gradient_spike(history: History) -> Finding:
    norm, usual = history.mean("grad_norm"), history.usual("grad_norm")
    if not norm > GRADIENT_JUMP * usual:
        return None
    return (
        f"The gradient norm jumped to {norm:,.5g}, from a usual {usual:.2g}.",
        "Clipping to --max_grad_norm limits the harm of one spike. If they keep coming, lower --learning_rate.",
    )


def no_learning(history: History) -> Finding:
    if history.step not in STALL_STEPS or not history.learns_from_rewards:
        return None
    rewards = history.between("reward", 0, history.step)
    half = len(rewards) // 2
    if len(rewards) < STALL_VALUES or 0.95 < history.mean("rollout/accuracy", RECENT_STEPS) <= 1:
        return None
    early, late = rewards[:half], rewards[-half:]
    gain = fmean(late) - fmean(early)
    noise = 2 * math.sqrt((np.var(early, ddof=1) + np.var(late, ddof=1)) / half)  # two standard errors of the gain
    slight = STALL_GAIN * max(1, abs(fmean(early)))
    # A run too noisy to tell gets the benefit of the doubt, and so does one that rose at once and then levelled off.
    if gain > noise or gain + noise > slight or fmean(late) - history.opening("reward") > 2 * slight:
        return None
    return (
        f"The model is not learning: the reward averaged {fmean(early):.3f} in the first half of the "
        f"{history.step} steps so far, and {fmean(late):.3f} in the second.",
        "Read some completions, and check that the reward finds their answers. If the model is rarely right, "
        "warm-start it with `vlm-grpo sft` or use easier rows. Otherwise try a higher --learning_rate.",
    )


def equal_rewards(history: History) -> Finding:
    share = history.mean("frac_reward_zero_std", RECENT_STEPS)
    if not (share > EQUAL_SHARE and history.learns_from_rewards) or failing_judge(history):
        return None
    if history.mean("rollout/accuracy", RECENT_STEPS) > 0.5:
        advice = "The model already solves most of these rows: give it harder ones, or end the run."
    else:
        advice = "Try easier rows, a warm start with `vlm-grpo sft`, or a higher --num_generations or --temperature."
    return f"In {share:.0%} of recent groups every completion got the same reward, so they teach nothing.", advice


def failing_judge(history: History) -> Finding:
    steps = min(history.step, RECENT_STEPS)
    failed, *sent = (history.mean(f"grading/judge/{name}", steps) for name in ("failures", "requests", "cache_hits"))
    if not failed > FAILED_SHARE * sum(sent):
        return None
    return (
        f"The judge failed on {failed / sum(sent):.0%} of recent completions, which are left out of training.",
        "The terminal has the cause. Check the server, or lower --judge_concurrency or raise --judge_timeout.",
    )


def zero_reward(history: History) -> Finding:
    """`overlong` is a penalty, so 0 is its best."""
    rewards = {match[1]: key for key in history.series if (match := re.fullmatch("rewards/(.+)/mean", key))}
    names = [name for name, key in rewards.items() if name != "overlong" and not any(history.series[key].values)]
    if history.step < CUT_OFF_STEPS or not names:
        return None
    return (
        f"The reward {' and '.join(names)} has been 0 at every step, so it teaches nothing.",
        "Read some completions. Ask for the form that the reward pays for with --question_template, or teach it with "
        "`vlm-grpo sft`.",
    )


def validation_fell(history: History) -> Finding:
    for key, name in validation_scores(history.series).items():
        (steps, scores), rows = history.series[key], history.mean(f"{key.removesuffix('mean')}rows")
        best, last = max(scores), scores[-1]
        noise = FALL_ERRORS * math.sqrt(abs(best * (1 - best) + last * (1 - last)) / rows)
        if best - last > noise and best - last >= FALL:
            return (
                f"Validation accuracy{f' on {name}' * (key != 'eval_mean')} fell from {best:.2f} at step "
                f"{steps[scores.index(best)]} to {last:.2f}.",
                "Read some wrong rows. Resume an earlier checkpoint with a lower --learning_rate or a higher --beta.",
            )
    return None


def no_gradient(history: History) -> Finding:
    if history.mean("grad_norm", RECENT_STEPS) != 0 or equal_rewards(history) or failing_judge(history):
        return None
    return (
        f"The gradient was zero in the last {RECENT_STEPS} steps, so the model is not being trained.",
        "Check what leaves completions out of the loss: --curriculum with no right answers (see --right_threshold), "
        "--mask_truncated_completions, or --mask_unfinished_episodes.",
    )


def cut_off(history: History) -> Finding:
    share = history.mean("completions/clipped_ratio", CUT_OFF_STEPS)
    if not share > CUT_OFF_SHARE:
        return None
    return (
        f"{share:.0%} of recent completions were cut off at the length limit.",
        "Raise --max_completion_length, or ask for shorter reasoning. If the reward is rising and this share is "
        "falling, the model is learning to stay within the limit.",
    )


def collapse(history: History) -> Finding:
    answers = history.mean("rollout/top_answer_share", RECENT_STEPS)
    golds = history.mean("rollout/top_gold_share", RECENT_STEPS)
    if not (answers > COLLAPSE_SHARE and answers > golds + COLLAPSE_MARGIN):
        return None
    return (
        f"The model is collapsing to one answer: {answers:.0%} of recent completions give the same one, though the "
        f"most common reference answer covers {golds:.0%} of the rows.",
        "A constant guess can raise the reward. Go back to an earlier checkpoint with a lower --learning_rate or a "
        "higher --beta, balance the reference answers, or warm-start with `vlm-grpo sft`.",
    )


def logp_gap(history: History) -> Finding:
    gap, opening = history.mean("rollout/logp_gap", GAP_STEPS), history.opening("rollout/logp_gap")
    if not (gap > GAP_CEILING or (gap > GAP_GROWTH_FLOOR and gap > GAP_GROWTH * opening)):
        return None
    return (
        f"The engine and the trainer disagree: their log-probs differ by {gap:.2g} per token (rollout/logp_gap, "
        f"{opening:.2g} at the start).",
        "Keep importance correction on, and check that both use the same dtype. If rollouts are sampled ahead of "
        "the updates or used more than once, do less of that or lower --learning_rate.",
    )


def skipped_update(history: History) -> Finding:
    if not history.mean("update/skipped") > 0:
        return None
    return (
        "An update was skipped, because its gradient was not finite. It left the weights unchanged.",
        "Several in a row stop the run. Use bf16 rather than fp16, lower --learning_rate, and look for a reward that "
        "returns huge values.",
    )


def faster_split(history: History) -> Finding:
    """Assumes that each side's working time is inversely proportional to its devices, and that the sync stays."""
    trainer, engine = (history.mean(f"perf/{side}_wait_share", RECENT_STEPS) for side in ("trainer", "engine"))
    sizes = [history.mean(f"split/{name}") for name in ("ranks", "engines", "engine_size")]
    if history.step < SPLIT_STEPS or math.isnan(trainer + engine + sum(sizes)):
        return None
    ranks, engines, size = map(round, sizes)
    sync = history.mean("time/sync", RECENT_STEPS) / history.mean("step_time", RECENT_STEPS)

    def speed(other: Split) -> float:
        """Relative to today's."""
        return 1 / (sync + max((1 - trainer - sync) * ranks / other.ranks, (1 - engine) * engines / other.engines))

    given = Split(ranks, engines)
    if (best := fastest_split(given, size, speed)) == given:
        return None
    advice = (
        f"Start the next run with RANKS={best.ranks} and --vllm_data_parallel_size {best.engines} (`accelerate "
        "launch` takes the ranks as --num_processes). Adjust --gradient_accumulation_steps to keep the batch, and "
        "check it with `vlm-grpo plan`."
    )
    if best.engines > engines:
        advice += " If the engine waits for a few long completions, a higher --max_staleness helps more."
    return (
        f"Another split of the GPUs may be up to {speed(best) / speed(given):.1f}× as fast: the trainer waits for "
        f"{trainer:.0%} of each step, and the engine for {engine:.0%}.",
        advice,
    )


CHECKS: tuple[Callable[[History], Finding], ...] = (
    kl_spike,
    gradient_spike,
    no_learning,
    equal_rewards,
    failing_judge,
    zero_reward,
    validation_fell,
    no_gradient,
    cut_off,
    collapse,
    logp_gap,
    skipped_update,
    faster_split,
)


def not_yet_checked(series: Mapping[str, Series]) -> list[str]:
    """What a run is too short to be checked for."""
    waiting = []
    for key, (subject, steps, values) in NEEDS.items():
        if (logged := series.get(key)) and logged.steps[-1] < steps:
            waiting.append(f"{subject} (from step {steps})")
        elif logged and len(logged.steps) < values:
            waiting.append(f"{subject} (after {values} logged steps)")
    return waiting


class HealthMonitor:
    """Gives each warning once. It depends on the metrics alone, so replaying them restores it."""

    def __init__(self, has_own_loss: bool = False) -> None:
        self._history = History(has_own_loss)
        self._waiting = list(CHECKS)

    def observe(self, step: int, metrics: Mapping[str, object]) -> list[HealthWarning]:
        self._history.add(step, metrics)
        found = {check: finding for check in self._waiting if (finding := check(self._history))}
        self._waiting = [check for check in self._waiting if check not in found]
        return [HealthWarning(step, check.__name__, *finding) for check, finding in found.items()]
