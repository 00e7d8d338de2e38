"""The `detection`, `iou_accuracy` and `point` graders: labelled boxes or points, matched one to one with the gold's."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from vlm_grpo.data.layouts.golds import as_value
from vlm_grpo.rewards.graders.coordinates import Corners, Frame
from vlm_grpo.rewards.graders.iou import CORNERS, NUMBER, compare_boxes, has_area, starts_as_data

BOX_KEYS = ("bbox_2d", "bbox", "bboxes", "box_2d", "box", "boxes", "position")
PLACE_KEYS = (*BOX_KEYS, "point_2d", "point", "points", "coordinate")
LABEL_KEYS = (  # names come before numbers
    *("category_name", "category_names", "class_name", "class_names", "label_name", "label_names"),
    *("label", "labels", "category", "categories", "class", "classes", "name", "names", "ref"),
    *("category_id", "category_ids", "class_id", "class_ids", "label_id", "label_ids"),
)
LIST_KEYS = ("objects", "annotations", "detections")  # they hold the entries, and are no label

_PLACE = re.compile(
    rf"[(\[]?{CORNERS.pattern}|[(\[]{NUMBER},{NUMBER}[)\]]|\bx\d*=\"{NUMBER}\" y\d*=\"{NUMBER}\"|^{NUMBER},{NUMBER}$"
)
_NAMED_AXIS = re.compile(r"""["']x["']\s*:|\bx\d*=""", re.I)
_POINT = re.compile(rf"[(\[]{NUMBER},{NUMBER}[)\]]")

Item = TypeVar("Item")


class Place(NamedTuple):
    corners: Corners  # empty where an entry has no usable coordinates
    label: str = ""


class Targets(NamedTuple):
    places: tuple[Place, ...]
    frame: Frame


def read_places(text: str, bare: bool, frame: Frame, size: int) -> tuple[Place, ...] | None:
    """Boxes or points, of `size` numbers. Any other entry stays, with no coordinates, and counts as an extra one."""
    if (places := _places(text, size)) is None or (bare and not starts_as_data(text)):
        return None
    if _NAMED_AXIS.search(text):  # {"x": 1, "y": 2} means the same in any model's order
        frame = frame._replace(y_first=False)
    return tuple(Place(frame.answer(corners) if len(corners) == size else (), label) for corners, label in places)


def read_gold_boxes(text: str, frame: Frame) -> Targets | None:
    targets = read_gold_places(text, frame)
    return targets if targets and all(len(place.corners) == 4 for place in targets.places) else None


def read_gold_places(text: str, frame: Frame) -> Targets | None:
    """Boxes or points. `[]` says that there is nothing to find."""
    if (found := _places(text, size=4)) is None:
        return None
    places = tuple(place._replace(corners=frame.gold(place.corners)) for place in found)
    usable = all(len(corners) == 2 or (len(corners) == 4 and has_area(corners)) for corners, _ in places)
    return Targets(places, frame) if usable else None


def label_doubt(text: str, question: str) -> str | None:
    """Why the labels of a gold may not be compared as its author meant."""
    labels = [place.label for place in _places(text, size=4) or ()]
    keys = {key.lower() for key in re.findall(r"""["']([\w -]+)["']\s*:[\s\[]*["']""", text)}  # those that hold text
    if not any(labels) and (unread := sorted(keys - {*PLACE_KEYS, *LABEL_KEYS, *LIST_KEYS, "x", "y"})):
        return (
            f"has no label, so an answer with any label matches it. Not read: {', '.join(unread):.200}. If one of "
            "these keys holds the label, rename it to `label`"
        )
    if labels and all(map(str.isdecimal, labels)) and not {*labels} <= {*re.findall(r"\d+", question)}:
        return (
            "has numbers as labels, so an answer that gives a class's name scores 0. Put the names under `label`, or "
            "list the numbers in the question"
        )
    return None


def compare_detections(answer: tuple[Place, ...], gold: Targets) -> float:
    return _matched(answer, gold.places, compare_boxes)


def compare_at_threshold(answer: tuple[Place, ...], gold: Targets) -> float:
    least = max(gold.frame.iou_threshold - 1e-9, 1e-12)  # scaling must not round an exact half away
    return _matched(answer, gold.places, lambda box, target: compare_boxes(box, target) >= least)


def compare_points(answer: tuple[Place, ...], gold: Targets) -> float:
    def hits(point: Corners, target: Corners) -> bool:
        if len(target) == 2:
            return math.dist(point, target) <= gold.frame.point_radius
        return target[0] <= point[0] <= target[2] and target[1] <= point[1] <= target[3]

    return _matched(answer, gold.places, hits)


def best_pairs(answers: Sequence[Item], golds: Sequence[Item], credit: Callable[[Item, Item], float]) -> list[float]:
    """The credits of the one-to-one matching with the highest total."""
    from scipy.optimize import linear_sum_assignment

    credits = [[float(credit(answer, gold)) for gold in golds] for answer in answers] or [[]]
    return [credits[row][column] for row, column in zip(*linear_sum_assignment(credits, True), strict=True)]


def _matched(answer: tuple[Place, ...], gold: tuple[Place, ...], credit: Callable[[Corners, Corners], float]) -> float:
    """The credit of the best one-to-one matching, over the number of golds plus the answers left unmatched."""
    if not answer or not gold:
        return float(not answer and not gold)
    one_kind = len({target.label for target in gold}) == 1

    def pair(place: Place, target: Place) -> float:
        same_label = not target.label or place.label == target.label or (one_kind and not place.label)
        return float(credit(place.corners, target.corners)) if same_label and place.corners else 0.0

    best = best_pairs(answer, gold, pair)
    return sum(best) / (len(gold) + len(answer) - sum(value > 0 for value in best))


def _places(text: str, size: int) -> list[Place] | None:
    """`size` settles whether `(1, 2), (3, 4)` is one box or two points."""
    body = text.strip().strip("`").removeprefix("json").strip()
    if isinstance(value := as_value(body), list | dict):
        found = list(_in_value(value, ""))
        return found if found or value == [] else None
    return list(_in_text(" ".join(body.split()), size)) or None


def _in_value(value: Any, label: str) -> Iterator[Place]:
    if isinstance(value, dict):
        yield from _in_mapping(value, label)
    elif not isinstance(value, list | tuple):
        yield Place((), label)
    elif value and all(isinstance(item, int | float) and abs(item) < 1e9 for item in value):
        yield Place(tuple(map(float, value)), label)
    else:
        for item in value:
            yield from _in_value(item, label)


def _in_mapping(mapping: dict[Any, Any], label: str) -> Iterator[Place]:
    entry = {str(key).lower(): value for key, value in mapping.items() if value is not None}
    where = next((entry[key] for key in PLACE_KEYS if key in entry), None)
    where = [entry["x"], entry["y"]] if where is None and {"x", "y"} <= entry.keys() else where
    named = next((entry[key] for key in LABEL_KEYS if key in entry), label)
    if where is None:  # {"dog": [[...], [...]]}, or {"objects": [{...}]}
        for key, value in entry.items():
            yield from _in_value(value, "" if key in LIST_KEYS else _label(key))
    elif isinstance(named, list):  # columns, as in COCO on the hub: {"bbox": [...], "category": [...]}
        places = list(_in_value(where, ""))
        if len(places) != len(named):
            yield Place(())
        yield from (Place(place.corners, _label(name)) for place, name in zip(places, named, strict=False))
    else:
        yield from _in_value(where, _label(named))


def _in_text(text: str, size: int) -> Iterator[Place]:
    """`dog (1,2),(3,4) cat (5,6),(7,8)`: the words before a place label it, and the unlabelled ones after it."""
    if re.search(r'"\s*:', text):  # JSON that is broken or has prose around it: labels may follow their boxes
        entries = re.findall(r"\{[^{}]*\}", text)
        if entries and entries != [text]:
            yield from (place for entry in entries for place in _places(entry, size) or [Place(())])
            return
    label, start = "", 0
    for match in (_POINT if size == 2 and _POINT.search(text) else _PLACE).finditer(text):
        words = _label(re.sub(r"<[^<>]*(?:>|$)|^[^<>]*>|\band\b", " ", text[start : match.start()]))
        label, start = words or label, match.end()
        yield Place(tuple(float(number) for number in match.groups() if number is not None), label)


def _label(name: Any) -> str:
    return " ".join(re.findall(r"[^\W_]+", str(name).casefold()))
