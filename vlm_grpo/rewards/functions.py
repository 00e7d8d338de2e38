"""Our rewards, with TRL's signature. They are objects so that they pickle, and log under their registered names."""

from collections.abc import Callable
from functools import cache
from typing import Any

from vlm_grpo.errors import RewardError
from vlm_grpo.rewards import formats
from vlm_grpo.rewards.attempts import Attempt, split_attempts
from vlm_grpo.rewards.episodes import ZoomReward
from vlm_grpo.rewards.graders.table import GRADERS
from vlm_grpo.rewards.judge.reward import JudgeReward
from vlm_grpo.rewards.workers.grading import COUNTED, grade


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
            for kind in COUNTED:
                log_metric(f"grading/{name}/{kind}", float(grades.counts[kind]))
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


BuiltIn = AnswerReward | FormReward | JudgeReward | ZoomReward

accuracy_reward = AnswerReward("accuracy")
math_reward = AnswerReward("math")
count_reward = AnswerReward("count")
choice_reward = AnswerReward("choice")
text_reward = AnswerReward("text")
numeric_reward = AnswerReward("numeric")
boxed_reward = AnswerReward("boxed")
boxed_math_reward = AnswerReward("boxed_math")
iou_reward = AnswerReward("iou")
iou_accuracy_reward = AnswerReward("iou_accuracy")
detection_reward = AnswerReward("detection")
temporal_iou_reward = AnswerReward("temporal_iou")
point_reward = AnswerReward("point")
vqa_reward = AnswerReward("vqa")
anls_reward = AnswerReward("anls")
relaxed_reward = AnswerReward("relaxed")
mathvista_reward = AnswerReward("mathvista")
mmmu_reward = AnswerReward("mmmu")
edit_distance_reward = AnswerReward("edit_distance")
trance_reward = AnswerReward("trance")
trance_partial_reward = AnswerReward("trance_partial")
trance_penalty_reward = AnswerReward("trance_penalty")
judge_reward = JudgeReward()
zoom_reward = ZoomReward(accuracy_reward)
format_reward = FormReward("format", formats.two_blocks)
format_four_block_reward = FormReward("format_four_block", formats.four_blocks)
tags_reward = FormReward("tags", formats.tag_credit)
overlong_reward = FormReward("overlong", formats.overlong_penalty)
