"""The `text` grader: equality after normalising, and never a substring match."""

import re
import unicodedata
from typing import NamedTuple

from vlm_grpo.rewards.graders.answer import undecorate, unstyle
from vlm_grpo.rewards.graders.statements import claim, final_statement

_TYPOGRAPHY = str.maketrans(
    {"’": "'", "‘": "'", "“": '"', "”": '"', "‐": "-", "–": "-", "—": "-", "−": "-", "\u200b": ""}
)
_ARTICLE = re.compile(r"(?<!\S)(?:the|an?) (?=\S)(?!(?:and|or)\b)")
_HYPHEN = re.compile(r"(?<=\w)(?:-| - )(?=\w)")
_JOINT = re.compile(r"(?<=[^\W\d])[-‐](?=\w)")  # e-mail is also email, and F-16 is F16
_INNER_MARK = re.compile(r"""(?<!\d)[,:;](?!\d)|(?<=[a-z])[.,:;]|[.,:;](?= )|(?<=\d)[,:;](?=[a-z])|["()，、]""")
_NO_GLOSS = re.compile(r"(?i)\b(?:or|and|not?|maybe|perhaps|p(?:oss|rob)[ia]bl[ey]|likely|unsure|wrong|if|but)\b|\?")
_ELSEWHERE = re.compile(r" (?:next to|near|besides?|behind|above|below|under|than|before|after|(?:left|right) of) ")
_COPULAS = frozenset({"is", "are", "was", "were"})
_NOT_ASKED = ("or", "and", "not", "no", "non", "without", "yes", "true", "false")


def read_text(text: str) -> str | None:
    text = unicodedata.normalize("NFKC", unstyle(text)).casefold().translate(_TYPOGRAPHY)
    if re.search(r"\\[a-z]|\^", text):
        return re.sub(r"\s|\$", "", text)  # in a formula, every bracket and sign counts
    if text.startswith("["):
        text = re.sub(r"""["']\s*,\s*["']|,(?=[^\W\d])""", ", ", text)  # a list, however it is quoted and spaced
    text = _ARTICLE.sub("", _trim(" ".join(text.split())))
    return _HYPHEN.sub(" ", _trim(text)) or None


class Wording(NamedTuple):
    forms: tuple[str, ...]  # the ways to read it
    asked: frozenset[str]  # the question's words, which may stand around it


def read_wording(text: str, bare: bool = False, problem: str = "") -> Wording | None:
    """The whole text, then the answer that it states. The gold may be either: "No, thanks" can be a sign's text."""
    readings = [text]
    if not bare:
        stated = undecorate(final_statement(text) or text)
        readings += [stated, claim(stated)]
    readings += [part for reading in readings for part in _without_gloss(reading, may_explain=not bare)]
    forms = [form for reading in readings if (form := _without_punctuation(reading))]
    forms += [_without_punctuation(_JOINT.sub("", reading)) for reading in readings if _JOINT.search(reading)]
    return Wording(tuple(dict.fromkeys(forms)), _asked(problem)) if forms else None


def compare_text(answer: Wording, gold: Wording) -> float:
    """Words of the question may be added or left out at either end: `left lung` is `left`, for "Which lung?"."""
    pairs = (sorted((ours, theirs), key=len) for ours in answer.forms for theirs in gold.forms)
    return float(any(short == long or _is_padded(long, short, gold.asked) for short, long in pairs))


def _is_padded(long: str, short: str, asked: frozenset[str]) -> bool:
    before, found, after = f" {long} ".partition(f" {short} ")
    added = {*before.split(), *after.split()}
    return bool(found and added & asked and added - _COPULAS <= asked and not {*short.split()} <= asked | _COPULAS)


def _asked(question: str) -> frozenset[str]:
    """The words for what is asked about. Those that offer an answer, deny one or name another thing are left out."""
    question = _ARTICLE.sub("", " ".join(question.casefold().partition("?")[0].split()))
    offered = re.findall(r"[\w-]+(?=,| or\b)|(?:(?<=, )|(?<=\bor ))[\w-]+", question)
    words = _without_punctuation(_ELSEWHERE.split(question)[0]).split()
    return frozenset(words) - {*_without_punctuation(" ".join(offered)).split(), *_COPULAS, *_NOT_ASKED}


def _without_punctuation(text: str) -> str:
    if re.search(r"\\[a-z]|\^", key := read_text(text) or ""):
        return key
    key = _INNER_MARK.sub(" ", re.sub(r"(?<=[a-z])'(?=[a-z])|(?<=\b[a-z])\. ?(?=[a-z]\b(?!'))", "", key))  # men's, U.S.
    key = re.sub(r" ?/ ?", "/", key.replace("&", " and "))
    return re.sub(r"(?<=\d) (?=[a-z])", "", " ".join(key.split()))  # 64 GB is 64GB


def _without_gloss(text: str, may_explain: bool) -> list[str]:
    """Both sides of `CT (computed tomography)`. Other words in brackets must describe the answer, and not be one."""
    if not (match := re.fullmatch(r"([^()]{1,200}?) ?\(([^()]{1,200})\)\W*", text)) or _NO_GLOSS.search(match[2]):
        return []
    short, long = sorted(match.groups(), key=len)
    letters = re.sub(r"\W|(?<=[A-Z])s$", "", short)
    if (
        re.fullmatch("[A-Z]{2,7}", letters)
        and len(long) > 2 * len(letters)
        and re.match(".*?".join(letters), long, re.I)
    ):
        return [short, long]
    head, gloss = (set(part.casefold().split()) for part in match.groups())
    describes = match[2].islower() and len(gloss) > 1 and not head & gloss and not match[1].isupper()
    return [match[1]] if may_explain and describes else []


def _trim(text: str) -> str:
    """Drop outer punctuation, but not the signs that make `-5`, `.5`, `C#` and `50%` what they are."""
    start, end = 0, len(text)
    while start < end and _is_punctuation(text[start]) and not re.match(r"[-.]\d|-\.\d", text[start : start + 3]):
        start += 1
    while start < end and _is_punctuation(text[end - 1]) and text[end - 1] not in "#%":
        if text[end - 1] == "-" and re.fullmatch("ab|[a-fo]", text[start : end - 1]):
            break  # a blood group or a grade
        end -= 1
    return text[start:end]


def _is_punctuation(character: str) -> bool:
    return character in " `" or unicodedata.category(character).startswith("P")
