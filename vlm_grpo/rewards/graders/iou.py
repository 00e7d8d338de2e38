"""The `iou` grader: the overlap of one box with the gold's."""

import re

from vlm_grpo.rewards.graders.coordinates import Corners, Frame

NUMBER = r"\s*(-?\d{1,9}(?:\.\d+)?)\s*"
CORNERS = re.compile(rf"(?<![\w.]){NUMBER},{NUMBER}(?:[)\]]\s*,?\s*[(\[]|,){NUMBER},{NUMBER}(?!\s*,\s*-?\d|[\d.])")


def read_box(text: str, bare: bool, frame: Frame) -> Corners | None:
    """One box, as `[x1, y1, x2, y2]` or `(x1,y1),(x2,y2)`, alone or in JSON. Several different boxes are a hedge."""
    if (numbers := _only_box(text)) is None or (bare and not starts_as_data(text)):
        return None
    return box if has_area(box := frame.answer(numbers)) else None


def read_gold_box(text: str, frame: Frame) -> Corners | None:
    return box if (numbers := _only_box(text)) and has_area(box := frame.gold(numbers)) else None


def compare_boxes(answer: Corners, gold: Corners) -> float:
    width = min(answer[2], gold[2]) - max(answer[0], gold[0])
    height = min(answer[3], gold[3]) - max(answer[1], gold[1])
    if width <= 0 or height <= 0:
        return 0.0
    return width * height / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (answer, gold)) - width * height)


def has_area(box: Corners) -> bool:
    return box[0] < box[2] and box[1] < box[3]


def starts_as_data(text: str) -> bool:
    """With no `<answer>` block, coordinates inside a sentence are not an answer."""
    return bool(re.match(r"\s*(?:[\[({<\d`]|json)", text))


def _only_box(text: str) -> Corners | None:
    text = " ".join(text.split())
    if re.search(r"\d(?: ?, ?-?[\d.]+){4}", text):
        return None
    boxes = {tuple(map(float, corners)) for corners in CORNERS.findall(text)}
    return boxes.pop() if len(boxes) == 1 else None
