"""The benchmarks' own metrics. Each takes an answer as it was written, and normalises it only as its benchmark does.

MathVista's and MMMU's are lenient, so they are for figures to publish and not for training.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase as LETTERS

ANLS_THRESHOLD = 0.5
RELAXED_TOLERANCE = 0.05
FULL_AGREEMENT = 3  # annotators

_PUNCTUATION = ';/[]"{}()=+\\_-><@`!'
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {"none": "0"} | {word: str(value) for value, word in enumerate(_NUMBER_WORDS)}
# The apostrophe is optional in these, except where leaving it out spells another word (we'll, she'd).
_CONTRACTION = re.compile(r"(?!(?:i'\w+|we'(?:ll|re|d)|she'd|s?he'll)$).*(?:n't|'(?:ve|re|ll|d|clock|am|all|twas))")
_YEAR = re.compile(r"(?:18|19|20)\d\d(?:\.0)?")  # pandas writes 2019.0 if the column has a gap
_MMMU_CUES = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
_MMMU_NUMBERS = (
    r"-?\b\d{1,3}(?:,\d{3})+\b",
    r"-?\d+(?:\.\d+)?[eE][+-]?\d+",
    r"-?(?:\d+\.\d+|\.\d+|\d+\b)(?![eE][+-]?\d+)(?![,\d])",
)


def read_vqa(text: str, bare: bool = False, answers: Sequence[str] = ()) -> str:
    """The normal form of the VQA and TextVQA evaluation server."""
    text = re.sub(r"[,?]", "", text.lower()).replace("'s", " 's").strip().replace("\n", " ").replace("\t", " ")
    # A mark joins its neighbours if it also occurs beside a space, and otherwise separates them.
    marks = {ord(mark): "" if f"{mark} " in text or f" {mark}" in text else " " for mark in _PUNCTUATION}
    words = re.sub(r"\.(?!\d)", "", text.translate(marks)).split()
    words = [_NUMBERS.get(word, word) for word in words if word not in ("a", "an", "the")]
    return " ".join(word.replace("'", "") if _CONTRACTION.fullmatch(word) else word for word in words)


def read_votes(text: str, answers: Sequence[str] = ()) -> list[str]:
    return [read_vqa(answer) for answer in answers or [text]]


def compare_vqa(answer: str, annotators: list[str]) -> float:
    """The mean, over leaving out each annotator in turn, of min(1, those who agree / 3)."""
    agreeing, everyone = annotators.count(answer), len(annotators)
    if everyone <= FULL_AGREEMENT:  # no answer could reach 1, so these are simply the accepted answers
        return float(agreeing > 0)
    credit = agreeing * min(agreeing - 1, FULL_AGREEMENT) + (everyone - agreeing) * min(agreeing, FULL_AGREEMENT)
    return credit / (everyone * FULL_AGREEMENT)


def read_anls(text: str, bare: bool = False) -> str:
    return " ".join(text.lower().split())


def compare_anls(answer: str, gold: str) -> float:
    return alike if (alike := similarity(answer, gold)) >= ANLS_THRESHOLD else 0.0


def similarity(answer: str, gold: str) -> float:
    """1 minus the Levenshtein distance over the longer length."""
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.normalized_similarity(answer, gold)


def compare_relaxed(answer: str, gold: str) -> bool:
    """ChartQA's relaxed accuracy, except that a year must be exact: 5% of one is a century."""
    given, wanted = _number(answer), _number(gold)
    if given is None or not wanted:
        return answer.lower() == gold.lower()
    return abs(given - wanted) / abs(wanted) <= (0 if _YEAR.fullmatch(gold) else RELAXED_TOLERANCE)


def _number(text: str) -> float | None:
    try:
        value = float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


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
