"""MathVista's and MMMU's own scoring. Both are lenient, so they are for figures to publish and not for training."""

import re
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase as LETTERS

_MMMU_CUES = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
_MMMU_NUMBERS = (
    r"-?\b\d{1,3}(?:,\d{3})+\b",
    r"-?\d+(?:\.\d+)?[eE][+-]?\d+",
    r"-?(?:\d+\.\d+|\.\d+|\d+\b)(?![eE][+-]?\d+)(?![,\d])",
)


def read_mathvista(text: str, bare: bool = False, choices: Sequence[str] = ()) -> str:
    """With options, the one that a letter names, or else the one that is fewest edits away."""
    from rapidfuzz.distance import Levenshtein

    if not choices:
        return text
    text = named[1].upper() if (named := re.search(r"\(([a-zA-Z])\)", text)) else text
    by_letter = dict(zip(LETTERS, choices, strict=False))
    return "option " + by_letter.get(text, min(choices, key=lambda option: Levenshtein.distance(text, option)))


def compare_mathvista(answer: str, gold: str) -> bool:
    """A number is rounded to the reference's decimals, or cut to a whole number."""
    with suppress(ValueError, OverflowError):
        decimals, wanted = len(gold.partition(".")[2]), float(gold)
        return wanted == (round(float(answer), decimals) if decimals else int(float(answer)))
    return answer == gold


def read_mmmu(text: str, bare: bool = False, choices: Sequence[str] = ()) -> tuple[str | float, ...] | None:
    """An option's letter, or all that an open answer may state. Where MMMU would guess at random, None."""
    if choices:
        return _mmmu_option(text, dict(zip(LETTERS, choices, strict=False)))
    *earlier, last = (text := text.strip().strip(".").lower()).split("\n")
    tails = [*(_shortest_tail(line, _MMMU_CUES) for line in earlier), _shortest_tail(last, (*_MMMU_CUES, "="))]
    claims = [tail for tail in tails if tail not in ("", *":,.!?;'")] or [text]
    numbers = [number for claim in claims for pattern in _MMMU_NUMBERS for number in re.findall(pattern, claim)]
    return tuple(form for each in claims + numbers for form in _mmmu_forms(each))


def read_mmmu_gold(text: str, choices: Sequence[str] = ()) -> tuple[str | float, ...]:
    return (text,) if choices else _mmmu_forms(text)


def compare_mmmu(answer: tuple[str | float, ...], gold: tuple[str | float, ...]) -> bool:
    """Text need only hold the reference."""
    texts = [each for each in answer if isinstance(each, str)]
    return any(any(each in text for text in texts) if isinstance(each, str) else each in answer for each in gold)


def _mmmu_option(text: str, options: dict[str, str]) -> tuple[str] | None:
    """The last letter in brackets, or else the last that stands alone, or else in a long answer the last option."""
    for mark in ",.!?;:'":
        text = text.strip(mark)
    searches = [(f" {text} ", {letter: form.format(letter) for letter in options}) for form in ("({})", " {} ")]
    if len(text.split()) > 5:
        searches.append((f" {text.lower()} ", {letter: option.lower() for letter, option in options.items()}))
    for searched, spellings in searches:
        if places := {letter: searched.rfind(each) for letter, each in spellings.items() if each in searched}:
            return (max(places, key=places.__getitem__),)
    return None


def _shortest_tail(line: str, cues: Sequence[str]) -> str:
    return min(filter(None, (line.rpartition(cue)[2].strip() for cue in cues if cue in line)), key=len, default="")


def _mmmu_forms(text: str) -> tuple[str | float, ...]:
    with suppress(ValueError):
        return (round(float(text.replace(",", "")), 2),)
    text = text.strip().lower()
    return (f" {text}", f"{text} ") if len(text) == 1 else (text,)
