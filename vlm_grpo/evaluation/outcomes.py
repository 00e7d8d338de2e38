"""How a row came out: strictly, as the reward grades it, and with answers in prose read too. This needs no torch."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from vlm_grpo.rewards.attempts import Attempt, question_text
from vlm_grpo.rewards.graders.answer import last_boxed, locate_answer
from vlm_grpo.rewards.graders.prose import prose_readings
from vlm_grpo.rewards.graders.table import GRADERS
from vlm_grpo.rewards.workers.grading import grade, row_grader

ANSWER_CHARACTERS = 200
LENIENT = {"mathvista", "mmmu"}  # they would take one of several readings for right by chance


class Mark(NamedTuple):
    """Of one completion, under its names in `completions.jsonl`."""

    answer: str | None
    accuracy: float | None
    prose_accuracy: float | None
    right: bool | None
    failed: bool  # the accuracy reward gave no verdict, which says nothing of the completion


class Outcome(NamedTuple):
    """The means are over the row's completions."""

    accuracy: float
    prose_accuracy: float
    unanswered: float
    solved: bool  # most completions are right
    answer: str  # of one that agrees with `solved`; with none found, the end of its text

    @staticmethod
    def of(marks: Sequence[Mark], texts: Sequence[str], redact: Callable[[str], str] = str) -> "Outcome | None":
        """None if no completion is graded. One that a grader passes over is wrong, or being unreadable would pay."""
        if all(mark.accuracy is None for mark in marks):
            return None
        marks, texts = zip(*(pair for pair in zip(marks, texts, strict=True) if not pair[0].failed), strict=True)
        right = [bool(mark.right) for mark in marks]
        shown = right.index(solved := 2 * sum(right) > len(right))
        text = redact(texts[shown])
        answer = marks[shown].answer if text == texts[shown] else None  # it could be part of a credential
        return Outcome(
            accuracy=fmean(mark.accuracy or 0.0 for mark in marks),
            prose_accuracy=fmean(mark.prose_accuracy or 0.0 for mark in marks),
            unanswered=fmean(mark.answer is None and (mark.accuracy or 0) <= 0 for mark in marks),
            solved=solved,
            answer=(answer or text[-ANSWER_CHARACTERS:])[:ANSWER_CHARACTERS],
        )


def prose_accuracy(reward: str | None, attempt: Attempt, strict: float | None) -> float | None:
    """A wrong completion that marks no answer is read again as prose. For a user's reward, `accuracy` reads it."""
    columns = attempt.columns
    if (strict or 0) > 0 or reward in (None, "judge") or columns.get("solution") is None:
        return strict
    name = str(reward) if reward in GRADERS.keys() - LENIENT else "accuracy"
    grader = GRADERS[row_grader(name, columns)]
    marked = last_boxed(attempt.text) if grader.last_box else locate_answer(attempt.text, attempt.in_think)
    if (marked and not marked.bare) or "frame" in grader.takes:  # the graders of boxes read prose themselves
        return strict
    form = "\\boxed{{{}}}" if grader.last_box else "<answer>{}</answer>"
    readings = prose_readings(attempt.text, question_text(columns), attempt.in_think)
    scores = grade(name, [Attempt(form.format(each), False, columns) for each in readings]).rewards
    return max(filter(None, scores), default=strict)
