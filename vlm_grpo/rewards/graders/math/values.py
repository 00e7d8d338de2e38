"""The shape of a mathematical answer: one value with its name and unit, or several in a list, tuple or ratio."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from vlm_grpo.rewards.graders.math.notation import OPENERS, closing, depths, normalise, split_outside_brackets
from vlm_grpo.rewards.graders.math.units import Unit, split_unit
from vlm_grpo.rewards.graders.sentence import ALTERNATIVES, stated_values
from vlm_grpo.rewards.graders.statements import final_statement

MAX_LENGTH = 600  # characters
MAX_DEPTH = 16  # brackets

_NAME = re.compile(
    r"(?:m ?)?(?:\\[A-Za-z]+ ?)*(?:[A-Za-z']*|(?<=angle )\d|(?<=angle)\d) ?(?:_\{.*\}|_\w|(?<=[a-z])\d)? ?(?:\(\w\))?"
)


@dataclass(frozen=True)
class Value:
    latex: str
    unit: Unit | None = None
    name: str = ""  # the left-hand side, if it was written as an equation
    exact: str = ""  # what stood before a closing `≈`
    shape: str = ""  # "" for one value; else "list", "or", "set", "ratio", or a tuple's or an interval's brackets
    items: tuple["Value", ...] = ()
    source: str = field(default="", compare=False)  # the value with the words around it

    @property
    def is_assignment(self) -> bool:
        """`x = …` or `∠A = …`, and not an equation such as `2x + y = …`."""
        return bool(_NAME.fullmatch(self.name)) or not re.search("[a-z]", re.sub(r"\\[A-Za-z]+", "", self.name))


@lru_cache(maxsize=8192)
def read_value(text: str, bare: bool = False) -> Value | None:
    if re.fullmatch(r"-?[0-9]{1,99}(?:\.[0-9]{1,99})?", text):
        return Value(text)
    text = text if bare else final_statement(text) or text
    if len(text) > MAX_LENGTH or max(depths(text), default=0) > MAX_DEPTH:
        return None
    text = normalise(text)
    formulas = stated_values(text, bare)
    if not formulas:
        return None
    items = [_value(part) for formula in formulas for part in split_outside_brackets(formula, ",;") if part]
    items = [signed for item in items for signed in _both_signs(item)]
    if len(items) < 2:
        return replace(items[0], source=text) if items else None
    shape = "or" if ALTERNATIVES.search(text) else "list"
    return Value(", ".join(formulas), shape=shape, items=tuple(items), source=text)


def _value(text: str) -> Value:
    text = re.split(r"\\(?:Rightarrow|implies)|[⇒⟹]|=>", text)[-1].strip()
    text = re.sub(r"^[a-z] ?\\in(?![a-z]) ?|^[A-Z]{1,3}: ", "", text)
    *earlier, last = split_outside_brackets(text, "=≈")
    if earlier and re.search(r"[<>]|\\[lgn]e\b", text):
        return Value(text)
    if len(earlier) == 1 and re.fullmatch("[a-z]|[A-Z]{1,3}", last) and not re.search("[A-Za-z]", earlier[0]):
        earlier, last = [last], earlier[0]  # 12 = x
    last, unit = split_unit(re.sub(r"^[A-Z]'?(?= ?\(.*,)", "", last).strip())  # the P of a point P(1, 2)
    exact = ""
    if earlier and text.rfind("≈") > text.rfind("="):
        exact, earlier_unit = split_unit(earlier[-1])
        unit = unit or earlier_unit
    return replace(_structure(last), unit=unit, name=earlier[0] if earlier else "", exact=exact)


def _structure(text: str) -> Value:
    plain = text.replace("\\{", "{").replace("\\}", "}")
    if plain[:1] in tuple(OPENERS) and closing(plain, 0) == len(plain) - 1:
        parts = split_outside_brackets(plain[1:-1], ",;")
        if len(parts) > 1 or text.startswith("\\{"):
            shape = "set" if plain[0] == "{" else plain[0] + plain[-1]
            items = [_both_signs(_value(part)) if shape == "set" else [_value(part)] for part in parts]
            return Value(text, shape=shape, items=tuple(item for signed in items for item in signed))
    if len(parts := split_outside_brackets(text, ":")) > 1:
        return Value(text, shape="ratio", items=tuple(Value(part) for part in parts))
    return Value(text)


def _both_signs(value: Value) -> list[Value]:
    if value.shape or value.latex.count("\\pm") != 1:
        return [value]
    return [replace(value, latex=re.sub(r"\\pm ?", sign, value.latex).lstrip("+")) for sign in "+-"]
