"""Our rewards, with TRL's signature. They are objects so that they pickle, and log under their registered names."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from vlm_grpo.errors import RewardError
from vlm_grpo.rewards import formats
from vlm_grpo.rewards.attempts import Attempt, split_attempts
from vlm_grpo.rewards.episodes import ZoomReward
from vlm_grpo.rewards.graders.table import GRADERS
from vlm_grpo.rewards.judge.reward import JudgeReward
from vlm_grpo.rewards.workers.grading import grade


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


RewardFunction = Callable[..., Any]
BuiltIn = AnswerReward | FormReward | JudgeReward | ZoomReward

_BUILT_IN: list[BuiltIn] = [
    *(AnswerReward(name) for name in ("accuracy", *GRADERS) if name != "label"),  # only `accuracy` picks that one
    JudgeReward(),
    ZoomReward(AnswerReward("accuracy")),
    FormReward("format", partial(formats.has_blocks, ("think", "answer"))),
    FormReward("format_four_block", partial(formats.has_blocks, ("summary", "caption", "think", "answer"))),
    FormReward("tags", formats.tag_credit),
    FormReward("overlong", formats.overlong_penalty),
]
REWARDS: dict[str, RewardFunction] = {reward.__name__: reward for reward in _BUILT_IN}
