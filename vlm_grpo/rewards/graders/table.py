"""The graders that compare an answer with a gold, and the questions that a worker answers with them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from vlm_grpo.rewards.graders import detection, metrics
from vlm_grpo.rewards.graders.choice import read_choice
from vlm_grpo.rewards.graders.coordinates import Frame
from vlm_grpo.rewards.graders.count import read_count, read_count_gold
from vlm_grpo.rewards.graders.iou import compare_boxes, read_box, read_gold_box
from vlm_grpo.rewards.graders.labels import compare_labels, read_label
from vlm_grpo.rewards.graders.math import comparison
from vlm_grpo.rewards.graders.spans import compare_spans, read_span
from vlm_grpo.rewards.graders.text import compare_text, read_wording
from vlm_grpo.rewards.graders.trance import compare_calls, read_calls


@dataclass(frozen=True)
class Grader:
    read: Callable[..., Any]  # an answer's text -> what it states, or None
    compare: Callable[[Any, Any], float] = operator.eq
    read_gold: Callable[..., Any] | None = None  # if a gold is not read as an answer is
    partial_credit: bool = False
    right_threshold: float = 1.0  # the reward from which an answer counts as right
    last_box: bool = False  # the answer is the last box, wherever it stands
    verbatim: bool = False  # the answer and the gold keep every character
    takes: tuple[str, ...] = ()  # the fields of a task that both readers get as keywords
    imports: tuple[str, ...] = ()  # modules that a worker loads before the deadline starts


def _verbatim(text: str, bare: bool = False) -> str:
    return text


_symbolic = partial(Grader, imports=("vlm_grpo.rewards.graders.math.algebra",))
_overlap = partial(Grader, partial_credit=True, right_threshold=0.5)
_metric = partial(Grader, partial_credit=True, verbatim=True)
_distance = partial(_metric, imports=("rapidfuzz.distance",))
_matching = partial(Grader, partial_credit=True, imports=("scipy.optimize",))
_places = partial(_matching, verbatim=True, takes=("frame",))
_boxes = partial(_places, partial(detection.read_places, size=4), read_gold=detection.read_gold_boxes)

GRADERS = {
    "math": _symbolic(comparison.read_math, comparison.compare_math, comparison.read_math_gold),
    "count": Grader(read_count, read_gold=read_count_gold),
    "choice": _symbolic(read_choice, takes=("choices",)),
    "text": Grader(read_wording, compare_text, partial(read_wording, bare=True), takes=("problem",)),
    "label": Grader(read_label, compare_labels),
    "numeric": _symbolic(comparison.read_number, comparison.compare_numeric, partial_credit=True),
    "boxed": Grader(_verbatim, last_box=True),
    "boxed_math": _symbolic(comparison.read_math, comparison.compare_math, comparison.read_math_gold, last_box=True),
    "iou": _overlap(read_box, compare_boxes, read_gold_box, takes=("frame",)),
    "iou_accuracy": _boxes(detection.compare_at_threshold),
    "detection": _boxes(detection.compare_detections, right_threshold=0.5),
    "point": _places(partial(detection.read_places, size=2), detection.compare_points, detection.read_gold_places),
    "temporal_iou": _overlap(read_span, compare_spans),
    "vqa": _metric(metrics.read_vqa, metrics.compare_vqa, metrics.read_votes, right_threshold=0.5, takes=("answers",)),
    "anls": _distance(metrics.read_anls, metrics.compare_anls, right_threshold=0.5),
    "relaxed": _metric(_verbatim, metrics.compare_relaxed),
    "mathvista": _distance(metrics.read_mathvista, metrics.compare_mathvista, takes=("choices",)),
    "mmmu": _metric(metrics.read_mmmu, metrics.compare_mmmu, metrics.read_mmmu_gold, takes=("choices",)),
    "edit_distance": _distance(_verbatim, metrics.similarity, right_threshold=0.9),
    "trance": _matching(read_calls, partial(compare_calls, near=0, function_only=0)),
    "trance_partial": _matching(read_calls, partial(compare_calls, near=0.5, function_only=0.25)),
    "trance_penalty": _matching(read_calls, partial(compare_calls, near=-0.25, function_only=-0.5)),
}


class Task(NamedTuple):
    """One question for a worker. Equal tasks are answered once."""

    question: Literal["gold", "same", "grade"]  # can the gold be read; do the texts agree; what do they score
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
    read_gold = grader.read_gold or grader.read
    if task.question == "gold":
        return float(read_gold(task.gold, **known) is not None)
    answers = [grader.read(text, task.bare, **known) for text in task.texts]
    if any(answer is None for answer in answers):
        return 0.0
    if task.question == "same":
        return float(all(_same(grader, answer, answers[0]) for answer in answers[1:]))
    if grader.partial_credit and len(set(answers)) > 1:
        return 0.0
    gold = read_gold(task.gold, **known)
    return float(min(grader.compare(answer, gold) for answer in answers))


def _same(grader: Grader, left: Any, right: Any) -> bool:
    return left == right or (
        not grader.partial_credit and bool(grader.compare(left, right) or grader.compare(right, left))
    )
