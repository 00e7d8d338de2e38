"""The `trance` graders: the calls that turn one scene into another."""

import re
from collections import Counter
from typing import NamedTuple

from vlm_grpo.rewards.graders.detection import best_pairs

_CALL = re.compile(r"\b(\w+)\(\s*(\w+)\s*,\s*('?)(\w+)\3\s*\)")


class Call(NamedTuple):
    function: str
    target: str
    value: str


def read_calls(text: str, bare: bool = False) -> tuple[Call, ...] | None:
    calls = [Call(function, target, value) for function, target, _, value in _CALL.findall(text)]
    if not calls or (bare and re.search(r"[^\W\d]", _CALL.sub("", text))):
        return None
    return tuple(sorted(calls))


def compare_calls(answer: tuple[Call, ...], gold: tuple[Call, ...], near: float, function_only: float) -> float:
    """`near` is the weight of a call with the right function and either the right object or the right value."""
    given, needed = set(answer), set(gold)
    predicted, wanted = sorted(given - needed), sorted(needed - given)
    near_matches = sum(best_pairs(predicted, wanted, _is_near))
    same_function = (Counter(call.function for call in predicted) & Counter(call.function for call in wanted)).total()
    earned = len(given & needed) + near * near_matches + function_only * (same_function - near_matches)
    return earned * (len(given) / len(answer)) / max(len(given), len(needed))


def _is_near(call: Call, gold: Call) -> bool:
    return call.function == gold.function and (call.target == gold.target or call.value == gold.value)
