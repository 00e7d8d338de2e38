"""Our rewards, with TRL's signature. They are objects so that they pickle, and log under their registered names."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from vlm_grpo.errors import RewardError
from vlm_grpo.markers import ANSWER, BOXES, END_THINK, THINK, with_think_tags
from vlm_grpo.rewards.attempts import Attempt, split_attempts
from vlm_grpo.rewards.episodes import zoom_bonuses
from vlm_grpo.rewards.graders.table import GRADERS
from vlm_grpo.rewards.judge.reward import JudgeReward
from vlm_grpo.rewards.workers.grading import grade

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def has_blocks(names: tuple[str, ...], attempt: Attempt) -> float:
    tags = [tag for name in names for tag in (f"<{name}>", f"</{name}>")]
    pieces = re.split(f"({'|'.join(tags)})", _whole_text(attempt), maxsplit=len(tags) + 1)
    inside, outside = pieces[2::4], pieces[0::4]
    return float(pieces[1::2] == tags and all(map(str.strip, inside)) and not any(map(str.strip, outside)))


def tag_credit(attempt: Attempt) -> float:
    """A quarter for each of the four tags that occurs exactly once."""
    return sum(_whole_text(attempt).count(tag) == 1 for tag in _TAGS) / len(_TAGS)


def overlong_penalty(attempt: Attempt) -> float:
    """0 until the last `overlong_buffer` tokens before the limit, then falling evenly to -1 at the limit."""
    ids, limit = attempt.columns.get("completion_ids"), attempt.columns.get("max_completion_length")
    if not isinstance(ids, list | tuple) or not isinstance(limit, int) or limit < 1:
        raise RewardError(
            "`overlong` needs `completion_ids` and `max_completion_length`. Give them as columns or, in TRL's trainer, "
            "use functools.partial(overlong_reward, max_completion_length=...)."
        )
    buffer = attempt.columns.get("overlong_buffer")
    buffer = max(1, limit // 5) if buffer is None else buffer
    if not isinstance(buffer, int | float) or not 0 < buffer <= limit:
        raise RewardError(f"overlong_buffer is {buffer!r}. Give a number of tokens from 1 to the limit, {limit}.")
    return max(-1.0, min(0.0, (limit - buffer - len(ids)) / buffer))


def _whole_text(attempt: Attempt) -> str:
    """A think block that the chat template has closed counts as written, and a family's own box as answer tags."""
    opening = f"{THINK}-{attempt.opening}" if attempt.opening.startswith(END_THINK) else attempt.opening
    thought, closed, said = with_think_tags(opening + attempt.text).rpartition(END_THINK)
    is_boxed = ANSWER not in said and any(all(said.count(mark) == 1 for mark in pair) for pair in BOXES.values())
    return thought + closed + (f"{ANSWER}{said}</answer>" if is_boxed else said)


class AnswerReward:
    """Compares each completion's answer with its `solution` and `answers`. None where none of them can be read."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, completions: list[Any], solution: Any = ..., **kwargs: Any) -> list[float | None]:
        name = self.__name__
        if solution is ... and kwargs.get("answers") is None:
            raise RewardError(f"The `{name}` reward needs a `solution` column. Rename the column that holds the gold.")
        grades = grade(name, split_attempts(completions, kwargs | {"solution": None if solution is ... else solution}))
        # Every key is logged on every call, because all ranks have to log the same keys.
        if log_metric := kwargs.get("log_metric"):
            for kind, count in grades.counts.items():
                log_metric(f"grading/{name}/{kind}", float(count))
            for grader in GRADERS if name == "accuracy" and completions else ():
                log_metric(f"grading/accuracy/share_{grader}", grades.graders.count(grader) / len(completions))
        if name == "accuracy" and (log_extra := kwargs.get("log_extra")):
            log_extra("grader", grades.graders)
        return grades.rewards


class FormReward:
    """Scores each completion's form or length, whatever its answer."""

    def __init__(self, name: str, measure: Callable[[Attempt], float]) -> None:
        self.__name__, self._measure = name, measure

    def __call__(self, completions: list[Any], **kwargs: Any) -> list[float | None]:
        return list(map(cache(self._measure), split_attempts(completions, kwargs)))


class ZoomReward:
    """1 for a right answer after a tool has shown an image. A `Scorer` says what is right; outside one, `accuracy`."""

    __name__ = "zoom"

    def __call__(self, completions: list[Any], **kwargs: Any) -> list[float | None]:
        grades = AnswerReward("accuracy")(completions, **kwargs | {"log_metric": None, "log_extra": None})
        return zoom_bonuses(completions, grades, 1.0)


RewardFunction = Callable[..., Any]
BuiltIn = AnswerReward | FormReward | JudgeReward | ZoomReward

_BUILT_IN: list[BuiltIn] = [
    *(AnswerReward(name) for name in ("accuracy", *GRADERS) if name != "label"),  # only `accuracy` picks that one
    JudgeReward(),
    ZoomReward(),
    FormReward("format", partial(has_blocks, ("think", "answer"))),
    FormReward("format_four_block", partial(has_blocks, ("summary", "caption", "think", "answer"))),
    FormReward("tags", tag_credit),
    FormReward("overlong", overlong_penalty),
]
REWARDS: dict[str, RewardFunction] = {reward.__name__: reward for reward in _BUILT_IN}
