"""The `trance` graders: the calls that turn one scene into another."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from vlm_grpo.rewards.graders.detection import best_pairs

_CALL = re.compile(r"\b(\w+)\(\s*(\w+)\s*,\s*('?)(\w+)\3\s*\)")


class Call(NamedTuple):
    function: str
    target: str
    value: str


@dataclass(frozen=True)
class Calls:
    unique: frozenset[Call]
    written: int  # repeats included


def read_calls(text: str, bare: bool = False) -> Calls | None:
    calls = [Call(function, target, value) for function, target, _, value in _CALL.findall(text)]
    if not calls or (bare and re.search(r"[^\W\d]", _CALL.sub("", text))):
        return None
    return Calls(frozenset(calls), len(calls))


def compare_calls(answer: Calls, gold: Calls, near: float = 0.0, function_only: float = 0.0) -> float:
    """`near` is the weight of a call with the right function and either the right object or the right value."""
    exact = answer.unique & gold.unique
    predicted, wanted = sorted(answer.unique - exact), sorted(gold.unique - exact)
    near_matches = sum(best_pairs(predicted, wanted, _is_near))
    same_function = (Counter(call.function for call in predicted) & Counter(call.function for call in wanted)).total()
    earned = len(exact) + near * near_matches + function_only * (same_function - near_matches)
    return earned * (len(answer.unique) / answer.written) / max(len(answer.unique), len(gold.unique))


def _is_near(call: Call, gold: Call) -> bool:
    return call.function == gold.function and (call.target == gold.target or call.value == gold.value)
