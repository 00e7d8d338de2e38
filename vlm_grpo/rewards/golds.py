"""How a run's graders read each of its golds, so that those that will not grade as meant are found before it starts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from tqdm import tqdm

from vlm_grpo.data.meanings import READ_AS, meaning
from vlm_grpo.data.rows import ORIGIN
from vlm_grpo.errors import ConfigError
from vlm_grpo.records import Example
from vlm_grpo.rewards.functions import AnswerReward
from vlm_grpo.rewards.graders.accuracy import gold_doubt, gold_fault, named_grader
from vlm_grpo.rewards.graders.coordinates import CONVENTIONS, Corners, gold_frame, original_size
from vlm_grpo.rewards.graders.detection import read_gold_places
from vlm_grpo.rewards.graders.iou import read_gold_box
from vlm_grpo.rewards.graders.table import GRADERS, Task
from vlm_grpo.rewards.judge.reward import JudgeReward
from vlm_grpo.rewards.registry import RewardFunction, bound_keywords, built_in
from vlm_grpo.rewards.workers.grading import Golds, read_golds, right_threshold, row_grader

Columns = dict[str, Any]

AT_ONCE = 2048  # rows
OVERHANG = 0.05  # of the image's side: annotators' boxes often cross its edge a little
MANY_BOXES = 20  # if most of this many miss their image, the coordinates are at fault, and not the rows
COORDINATE_FLAGS = (
    "Say what its numbers mean with --gold_box_convention (original, thousandths or fractions) and --gold_box_format "
    "(xyxy or xywh)"
)
BOX_OR_LIST = (
    "may be a box, or a list in which every number must be exact. Pass --reward_funcs with `iou` (one box), "
    "`detection` (several) or `math` (a list)"
)


@dataclass
class Review:
    """What the graders make of one data set's golds."""

    bad: dict[int, str] = field(default_factory=dict)  # by position, why a row cannot be graded
    doubts: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # the rows that have each
    graded: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))  # the golds, by how
    boxes_fit: dict[int, bool] = field(default_factory=dict)  # for each row with boxes or points on an image
    may_be_boxes: list[str] = field(default_factory=list)  # the rows whose gold is read as a list

    def doubt_messages(self) -> list[str]:
        """Each doubt once, with its first row."""
        return [
            f"{first} {doubt}{f'. That is so in {len(more) + 1:,} rows' * bool(more)}. To grade it as it is, pass "
            "--golds_as_written."
            for doubt, (first, *more) in self.doubts.items()
        ]

    def summary(self) -> list[str]:
        return [
            f"{how}: {len(golds):,} row{'s' * (len(golds) > 1)}, with golds such as {golds[0]!r:.60}"
            for how, golds in sorted(self.graded.items(), key=lambda each: -len(each[1]))
        ]


class GoldReaders:
    """The built-in graders among `funcs`. `flags` are the settings that they get beside a row's columns."""

    def __init__(self, funcs: Mapping[str, RewardFunction], flags: Columns) -> None:
        self._funcs, self._flags = funcs, flags
        ours = {name: built_in(func) for name, func in funcs.items()}
        self._has_judge = any(isinstance(func, JudgeReward) for func in ours.values())  # which reads any gold
        self._needs_golds = all(ours.values())  # a row with none may be meant for a user's reward
        self.kinds = {name: func.__name__ for name, func in ours.items() if isinstance(func, AnswerReward)}

    def review(self, examples: Any, needs_golds: bool = True) -> Review:
        """Of every row in a sequence of `Example`s. Without `needs_golds`, a row may have no gold."""
        review, rows = Review(), _gold_rows(examples if self.kinds else [])
        while batch := dict(islice(rows, AT_ONCE)):
            seen = {name: [self._as_seen(name, row) for row in batch.values()] for name in self.kinds}
            golds = {name: read_golds(kind, seen[name]) for name, kind in self.kinds.items()}
            for at, (index, row) in enumerate(batch.items()):
                readers = [name for name in self.kinds if golds[name][at].readable]
                for name in readers:
                    _review_row(review, examples, index, self.kinds[name], seen[name][at], golds[name][at])
                must_be_read = row.get("solution") is not None or (needs_golds and self._needs_golds)
                if must_be_read and not (readers or self._has_judge):
                    what = "can read no gold" + f" in {row.get('solution')!r:.80}" * (row.get("solution") is not None)
                    review.bad[index] = (
                        f"{row[ORIGIN]}: the reward {' or '.join(f'`{name}`' for name in self.kinds)} {what}. Correct "
                        "it, name another column with --solution_column, or choose --reward_funcs that read it."
                    )
        if len(review.may_be_boxes) > len(examples) / 2:
            review.doubts[BOX_OR_LIST] = review.may_be_boxes
        if len(review.boxes_fit) >= MANY_BOXES and sum(review.boxes_fit.values()) < len(review.boxes_fit) / 2:
            review.doubts[f"do not fit their images, so the others are wrong too. {COORDINATE_FLAGS}"] = ["Most golds"]
        return replace(review, doubts=defaultdict(list)) if self._flags["golds_as_written"] else review

    def right_threshold(self, name: str | None, example: Example) -> float:
        """The value of this reward from which an answer counts as right."""
        if (given := self._flags["right_threshold"]) is not None or name not in self.kinds:
            return 1.0 if given is None else given
        return right_threshold(self.kinds[name], self._as_seen(name, gold_columns(example)))

    def require_convention(self, examples: Iterable[Example]) -> None:
        """For a model whose coordinates are not known: refuse rows on which a grader would have to guess them."""
        for example in () if self._flags["box_convention"] else examples:
            for name, kind in self.kinds.items():
                row = {"images": example.images} | self._as_seen(name, gold_columns(example))
                if "frame" in GRADERS[row_grader(kind, row)].takes and original_size(row) and not row["box_convention"]:
                    raise ConfigError(
                        f"`{name}` grades boxes or points, and it is not known in which coordinates this model writes "
                        f"them. Pass --box_convention with one of: {', '.join(CONVENTIONS)}."
                    )

    def _as_seen(self, name: str, row: Columns) -> Columns:
        """The row with the settings that this reward gets beside it."""
        return self._flags | {key: row[key] for key in row if row[key] is not None} | bound_keywords(self._funcs[name])


def gold_columns(example: Example) -> Columns:
    return ({} if example.solution is None else {"solution": example.solution}) | example.columns


def _gold_rows(examples: Any) -> Iterator[tuple[int, Columns]]:
    """`Examples` gives them without opening an image."""
    rows = ((at, gold_columns(examples[at]) | {ORIGIN: examples[at].origin}) for at in range(len(examples)))
    rows = examples.reward_rows() if hasattr(examples, "reward_rows") else rows
    return iter(tqdm(rows, "Checking golds", len(examples), unit=" rows", delay=2, leave=False))


def _review_row(review: Review, examples: Any, index: int, reward: str, row: Columns, golds: Golds) -> None:
    first, which = golds.readable[0], f"{row[ORIGIN]}: the gold {row.get('solution')!r:.80}"
    was_guessed = reward == "accuracy" and not named_grader(row)
    meant = meaning(first.gold, row.get(READ_AS)) if was_guessed and first.grader != "choice" else None
    meant = "boxes" if meant and "frame" in GRADERS[first.grader].takes else meant
    if first.grader == "text" and len(first.gold.split()) > 12:
        meant = "long texts that an answer must repeat word for word (`judge` and `edit_distance` ask less)"
    review.graded[f"Graded by `{first.grader}`" + f", as {meant}" * bool(meant)].append(row.get("solution"))
    if meant == "lists" and not re.search(r"-|\b(?:19|20)\d\d\b", first.gold) and (images := examples[index].images):
        review.may_be_boxes.append("{}, on its {} x {} image,".format(which, *images[0].size))
    faults = [gold_fault(task.gold, task.grader) for task in golds.readable]
    if all(faults):  # one odd gold among several accepted answers does no harm
        review.bad[index] = f"{which} will not grade as meant: {faults[0]}."
    if doubt := gold_doubt(first, row, was_guessed, lambda: examples[index]):
        review.doubts[doubt].append(which)
    boxes = [task for task in golds.readable if "frame" in GRADERS[task.grader].takes]
    if boxes and (size := original_size({"images": examples[index].images} | row)):
        fault = _misfit([place for task in boxes for place in _corners(task, row | {"original_size": size})], size)
        review.boxes_fit[index] = review.boxes_fit.get(index, True) and not fault
        if fault:
            review.bad[index] = f"{which} {fault} its {size[0]} x {size[1]} image. {COORDINATE_FLAGS}."


def _corners(task: Task, row: Columns) -> list[Corners]:
    if task.grader == "iou":
        return [box] if (box := read_gold_box(task.gold, gold_frame(row))) else []
    return [place.corners for place in gold.places] if (gold := read_gold_places(task.gold, gold_frame(row))) else []


def _misfit(places: list[Corners], size: tuple[int, int]) -> str | None:
    shares = [value / size[at % 2] for corners in places for at, value in enumerate(corners)]
    if not all(-OVERHANG <= share <= 1 + OVERHANG for share in shares):
        return "lies outside"
    return "lies within the first pixel of" if places and max(map(max, places)) <= 1 else None
