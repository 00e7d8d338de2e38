"""Grading in the pool: what goes to the workers, and what their replies are worth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from vlm_grpo.data.layouts.answers import accepted_answers
from vlm_grpo.data.meanings import READ_AS
from vlm_grpo.records import Example
from vlm_grpo.rewards.attempts import Attempt, question_text, row_choices
from vlm_grpo.rewards.graders.accuracy import named_grader, pick_grader
from vlm_grpo.rewards.graders.answer import (
    gold_text,
    last_boxed,
    locate_answer,
    unstyle,
    verbatim_answer,
    verbatim_gold,
)
from vlm_grpo.rewards.graders.coordinates import row_frame, unscaled_frame
from vlm_grpo.rewards.graders.table import GRADERS, Task
from vlm_grpo.rewards.workers.pool import Failure, shared_pool

MAX_QUESTION = 600  # characters, at its end
BOX_COLUMNS = ("gold_box_format", "gold_box_convention")
GOLD_COLUMNS = ("solution", "answers", "choices", "options", "grader", "reward", READ_AS, *BOX_COLUMNS)

Key = TypeVar("Key")


@dataclass(frozen=True)
class Golds:
    """One row's accepted answers."""

    grader: str  # that of the first
    readable: list[Task]


@dataclass(frozen=True)
class Grades:
    rewards: list[float | None]
    graders: list[str]
    counts: dict[str, int]  # of the completions that could not be graded, by cause


def grade(name: str, attempts: list[Attempt]) -> Grades:
    """Each completion gets its best score against its row's accepted answers."""
    distinct = list(dict.fromkeys(attempts))
    golds = dict(zip(distinct, read_golds(name, [attempt.columns for attempt in distinct]), strict=True))
    tasks = [(each, task) for each in distinct for gold in golds[each].readable if (task := _answer_task(gold, each))]
    scores: dict[Attempt, list[float]] = {}
    failures: dict[Attempt, Failure] = {}
    for (attempt, _), result in zip(tasks, shared_pool().run([task for _, task in tasks]), strict=True):
        if isinstance(result, Failure):
            failures[attempt] = result
        else:
            scores.setdefault(attempt, []).append(result)
    rewards = [max(scores.get(each, [0.0])) if golds[each].readable else None for each in attempts]
    counts = {cause.value: sum(failures.get(each) is cause for each in attempts) for cause in Failure}
    counts["unreadable_golds"] = rewards.count(None)
    return Grades(rewards, [golds[each].grader for each in attempts], counts)


def read_golds(name: str, rows: Sequence[dict[str, Any]]) -> list[Golds]:
    """Rows with equal golds, such as a group's, are read once."""
    rows = [{it: row[it] for it in GOLD_COLUMNS if it in row} | {"problem": question_text(row)} for row in rows]
    keys = list(map(repr, rows))
    distinct = dict(zip(keys, rows, strict=True))
    golds = dict(zip(distinct, _read_distinct(name, list(distinct.values())), strict=True))
    return [golds[key] for key in keys]


def row_grader(name: str, columns: dict[str, Any]) -> str:
    """The grader that this reward tries first on this row. It needs no worker."""
    return _gold_tasks(name, columns)[0].grader


def right_threshold(name: str, columns: dict[str, Any]) -> float:
    """The reward from which an answer to this row counts as right."""
    grader = row_grader(name, columns)
    return unscaled_frame(columns).iou_threshold if grader == "iou" else GRADERS[grader].right_threshold


def answer_classes(texts: Sequence[str], example: Example) -> list[int | None]:
    """Number the answers in order of first appearance. Equal answers share a number; no answer is None."""
    columns = {"solution": example.solution, "problem": example.problem} | example.columns
    gold = _gold_tasks("accuracy", columns)[0]
    gold = gold._replace(gold="", grader=gold.grader if gold.gold else "math")
    tasks = [_answer_task(gold, Attempt(text, False, {})) for text in texts]
    found = {at: task._replace(question="same") for at, task in enumerate(tasks) if task}
    left = _holding(found)
    classes: dict[int, int] = {}
    while left:
        first, *others = left
        pairs = {at: found[at]._replace(texts=(found[at].texts[0], found[first].texts[0]), bare=False) for at in others}
        classes |= dict.fromkeys([first, *_holding(pairs)], len(set(classes.values())))
        left = [at for at in others if at not in classes]
    return [classes.get(at) for at in range(len(texts))]


def _read_distinct(name: str, rows: list[dict[str, Any]]) -> list[Golds]:
    """Where `accuracy` took a gold for math by its form, and `math` cannot read it, `text` gets it."""
    tasks = [_gold_tasks(name, row) for row in rows]
    readable = _readable([task for own in tasks for task in own])
    if name == "accuracy":
        for row, own in zip(rows, tasks, strict=True):
            for at, task in enumerate(own):
                if task.grader == "math" and task not in readable and not named_grader(row):
                    own[at] = task._replace(grader="text")
        readable |= _readable([task for own in tasks for task in own if task.grader == "text" and task not in readable])
    return [Golds(own[0].grader, [task for task in own if task in readable]) for own in tasks]


def _gold_tasks(name: str, columns: dict[str, Any]) -> list[Task]:
    """One for each distinct accepted answer, and at least one. `vqa` gets all annotators in a single task."""
    solutions = [columns["solution"]] if columns.get("solution") is not None else []
    answers = accepted_answers(columns.get("answers"), boxes_apart=True)
    solutions = list({repr(each): each for each in (*solutions, *answers)}.values())
    tasks = list(dict.fromkeys(_gold_task(name, columns | {"solution": each}) for each in solutions or [None]))
    tasks = [task for task in tasks if task.gold] or tasks
    return tasks[:1] if tasks[0].answers else tasks


def _gold_task(name: str, columns: dict[str, Any]) -> Task:
    grader = pick_grader(columns) if name == "accuracy" else name
    solution, takes = columns["solution"], GRADERS[grader].takes
    gold = verbatim_gold(solution) if GRADERS[grader].verbatim else gold_text(solution)
    if grader == "boxed" and isinstance(solution, str) and "<answer>" not in solution:
        box = last_boxed(solution)  # an exact match keeps the full stop and the asterisks that others drop
        gold = box.texts[0] if box else gold if solution.strip().startswith("$") else solution.strip()
    task = Task("gold", grader, gold, choices=row_choices(columns, unstyle(gold).strip()) if "choices" in takes else ())
    if "problem" in takes:
        return task._replace(problem=question_text(columns)[-MAX_QUESTION:])
    if "answers" in takes:
        return task._replace(answers=tuple(map(verbatim_gold, accepted_answers(columns.get("answers")))))
    return task._replace(frame=unscaled_frame(columns)) if "frame" in takes else task


def _readable(golds: list[Task]) -> set[Task]:
    return set(_holding({gold: gold for gold in golds if gold.gold}))


def _holding(tasks: dict[Key, Task]) -> list[Key]:
    """Of questions that take a yes or a no, those that get a yes."""
    return [key for key, result in zip(tasks, shared_pool().run(list(tasks.values())), strict=True) if result == 1]


def _answer_task(gold: Task, attempt: Attempt) -> Task | None:
    grader = GRADERS[gold.grader]
    locate = verbatim_answer if grader.verbatim else locate_answer
    answer = last_boxed(attempt.text) if grader.last_box else locate(attempt.text, attempt.in_think)
    frame = row_frame(attempt.columns) if "frame" in grader.takes else gold.frame
    return gold._replace(question="grade", texts=answer.texts, bare=answer.bare, frame=frame) if answer else None
