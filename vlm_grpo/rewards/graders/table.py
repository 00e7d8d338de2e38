"""The graders that compare an answer with a gold, and the questions that a worker answers with them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from vlm_grpo.rewards.graders import benchmarks, detection, metrics
from vlm_grpo.rewards.graders.choice import read_choice
from vlm_grpo.rewards.graders.coordinates import Frame
from vlm_grpo.rewards.graders.count import read_count, read_count_gold
from vlm_grpo.rewards.graders.iou import compare_boxes, read_box, read_gold_box
from vlm_grpo.rewards.graders.labels import compare_labels, read_label
from vlm_grpo.rewards.graders.math.comparison import (
    compare_math,
    compare_numeric,
    read_math,
    read_math_gold,
    read_number,
)
from vlm_grpo.rewards.graders.spans import compare_spans, read_span
from vlm_grpo.rewards.graders.text import compare_text, read_text_answer, read_text_gold
from vlm_grpo.rewards.graders.trance import compare_calls, read_calls


@dataclass(frozen=True)
class Grader:
    read: Callable[..., Any]  # an answer's text -> what it states, or None
    read_gold: Callable[..., Any]
    compare: Callable[[Any, Any], float] = operator.eq
    partial_credit: bool = False
    right_threshold: float = 1.0  # the reward from which an answer counts as right
    last_box: bool = False  # the answer is the last box, wherever it stands
    verbatim: bool = False  # the answer and the gold keep every character
    takes: tuple[str, ...] = ()  # the fields of a task that both readers get as keywords
    imports: tuple[str, ...] = ()  # modules that a worker loads before the deadline starts


def _verbatim(text: str, bare: bool = False) -> str:
    return text


_symbolic = partial(Grader, imports=("vlm_grpo.rewards.graders.math.algebra",))
_metric = partial(Grader, partial_credit=True, verbatim=True)
_distance = partial(_metric, imports=("rapidfuzz.distance",))
_matching = partial(_metric, takes=("frame",), imports=("scipy.optimize",))

GRADERS = {
    "math": _symbolic(read_math, read_math_gold, compare_math),
    "count": Grader(read_count, read_count_gold),
    "choice": _symbolic(read_choice, read_choice, takes=("choices",)),
    "text": Grader(read_text_answer, read_text_gold, compare_text, takes=("problem",)),
    "label": Grader(read_label, read_label, compare_labels),
    "numeric": _symbolic(read_number, read_number, compare_numeric, partial_credit=True),
    "boxed": Grader(_verbatim, _verbatim, last_box=True),
    "boxed_math": _symbolic(read_math, read_math_gold, compare_math, last_box=True),
    "iou": Grader(read_box, read_gold_box, compare_boxes, partial_credit=True, right_threshold=0.5, takes=("frame",)),
    "iou_accuracy": _matching(detection.read_boxes, detection.read_gold_boxes, detection.compare_at_threshold),
    "detection": _matching(
        detection.read_boxes, detection.read_gold_boxes, detection.compare_detections, right_threshold=0.5
    ),
    "point": _matching(detection.read_points, detection.read_gold_places, detection.compare_points),
    "temporal_iou": Grader(read_span, read_span, compare_spans, partial_credit=True, right_threshold=0.5),
    "vqa": _metric(
        metrics.read_vqa, metrics.read_annotators, metrics.compare_vqa, right_threshold=0.5, takes=("answers",)
    ),
    "anls": _distance(metrics.read_anls, metrics.read_anls, metrics.compare_anls, right_threshold=0.5),
    "relaxed": _metric(_verbatim, _verbatim, metrics.compare_relaxed),
    "mathvista": _distance(
        benchmarks.read_mathvista, benchmarks.read_mathvista, benchmarks.compare_mathvista, takes=("choices",)
    ),
    "mmmu": _metric(benchmarks.read_mmmu, benchmarks.read_mmmu_gold, benchmarks.compare_mmmu, takes=("choices",)),
    "edit_distance": _distance(_verbatim, _verbatim, metrics.similarity, right_threshold=0.9),
} | {
    name: _matching(
        read_calls, read_calls, partial(compare_calls, near=near, function_only=far), takes=(), verbatim=False
    )
    for name, near, far in [("trance", 0, 0), ("trance_partial", 0.5, 0.25), ("trance_penalty", -0.25, -0.5)]
}


class Task(NamedTuple):
    """One question for a worker. Equal tasks are answered once."""

    question: str  # "gold": can the gold be read? "answer": can the answer? "grade". "same": is `gold` the same answer?
    grader: str
    gold: str = ""
    texts: tuple[str, ...] = ()
    bare: bool = False
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()  # each annotator's
    frame: Frame = Frame()
    problem: str = ""


def answer_task(task: Task) -> float:
    grader = GRADERS[task.grader]
    task = task._replace(frame=Frame(*task.frame))  # it arrives as a JSON list
    known = {name: getattr(task, name) for name in grader.takes}
    if task.question == "gold":
        return float(grader.read_gold(task.gold, **known) is not None)
    answers = [grader.read(text, task.bare, **known) for text in task.texts]
    if any(answer is None for answer in answers):
        return 0.0
    if task.question == "answer":
        return float(all(_same(grader, answer, answers[0]) for answer in answers[1:]))
    if task.question == "same":
        return float(_same(grader, answers[0], grader.read(task.gold, False, **known)))
    if grader.partial_credit and len(set(answers)) > 1:
        return 0.0
    gold = grader.read_gold(task.gold, **known)
    return float(min(grader.compare(answer, gold) for answer in answers))


def _same(grader: Grader, left: Any, right: Any) -> bool:
    return left == right or (
        not grader.partial_credit and bool(grader.compare(left, right) or grader.compare(right, left))
    )
