"""The answer that a piece of prose commits to: "…, so the answer is 12", or "Yes, it is higher"."""

import re

_MARKER = re.compile(
    r"\b(?:answer|(?:correct|best|right) (?:option|choice))(?: letter)?(?: to (?:the|this|your) question)?"
    r"(?: (?:is|(?:would|should|must) be)\b[ *]*:?|[ *]*:)[\s*]*|(?:答案|选项)(?:[是为][:：]?|[:：])\s*",
    re.I,
)
_SENTENCE_END = re.compile(r"[.!?]\s+|[。\n]")
_CONCLUSION = re.compile(r"[.!]\s+(?=(?:Therefore|Thus|Hence|So),? )")
_DENIED = re.compile(
    r"\b(?:not|no|never|wrong|incorrect|false|doubt|unlikely)\b(?![^,:]*(?:[,:]|\bso\b))|n't[^,]*$", re.I
)
_ONE_OF_SEVERAL = re.compile(r"(?:^|,)\W*or\b|\b(?:if|unless|otherwise|alternative\w*|another|possible(?! to))\b", re.I)

_OPPOSITE = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_VERDICT = re.compile(
    r"(?!no[.:]\s*\d)[\"'*]*(yes|no|true|false)[\"'*]*"  # No. 5 is a number
    r"(?:[,.!;:]| [-–(]|\s*[—\n]| (?=(?:because|it|they|there)\b))\s*(?=\S)(?!if |or\b|\W*[a-z]\W*$)(.+)",
    re.I | re.S,
)
UNSURE = re.compile(
    r"\b(?:maybe|perhaps|possibly|wait|or not|not (?:sure|really)|unsure|unclear|depends|second thought|was wrong)\b"
    r"|\bno (?:idea|clue|way (?:to|of) (?:tell|know))|\b(?:or|but) (?:it|they) (?:could|might|may)\b"
    r"|(?:not|n't|unable|impossible)(?: \w+){0,2} (?:tell|say|know|determined?|answer(?:ed)?|information)\b",
    re.I,
)
_HEDGED_DETAIL = re.compile(  # "It is locked, possibly from inside"
    r"(?<=[a-z,] )(?<!\bbut )(?:maybe|perhaps|possibly) (?!(?:yes|no|not|it|they|there|so)\b)(?=\w)"
)
_PLAIN_NO = r"(?! [a-z])|\bno (?:it|they|there|if|or|is|was|would|seems|way|because)\b"  # not the "no" of "no gap"
# After "Yes" a denial, and after "No" a bare "it is", says the opposite.
_CONTRADICTS = {
    "yes": re.compile(r"(?:^(?:(?!because|since|\bas\b)[^,.;])*|\b(?:but|however|actually)\b.*)(?:\bnot|n't)\b", re.I),
    "no": re.compile(r"(?:^|\b(?:but|actually),? )(?:it|they|there) (?:is|are|does|do|was|were)\W*$", re.I),
}
# One reason, or one more sentence about the answer. "It is …" is left out, because it may name another.
_EXPLAINED = re.compile(
    r"(.+?)(?:,? because|, (?:since|as it)|\.\s+(?:Its|Their|(?:It|They)(?! is| are| was| were| \w+ be\b))) "
    r"((?:[^.;!?\n]|\.\d)+)"
)
_TAKES_BACK = re.compile(
    r"\b(?:or|but|however|\w*though|actually|also|too|instead|if|unless|so|therefore|not?|wrong|incorrect|tie[ds]?)\b"
    r"|n't",
    re.I,
)

_SENTENCE = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)\s+|(?<=[.!?][\"”*])\s+|\s*\n\s*|(?<=。)")
_RETRACTS = re.compile(
    r"^\W*(?:or|maybe|perhaps|possibly|alternatively|no(?=[,.]| is)|actually|correction|just kidding)(?!\w)"
    r"|\b(?:wait|second thought|was wrong|not sure|unsure|(?:that|this) is (?:wrong|incorrect|false))\b",
    re.I,
)


def opening(text: str) -> list[str]:
    """The sentences of an answer that goes on to give its reason. Empty if there is one, or a later one retracts."""
    first, *rest = [sentence for sentence in _SENTENCE.split(text) if sentence] or [""]
    return [first, *rest] if rest and not any(map(_RETRACTS.search, rest)) else []


def final_statement(text: str) -> str | None:
    """What follows the last "the answer is", or else a closing "Therefore, …". None if it is one offer of several."""
    markers = list(_MARKER.finditer(text))
    if not markers:
        *earlier, last = _CONCLUSION.split(text)
        return last if earlier and not UNSURE.search(last) else None
    lead = _SENTENCE_END.split(text[: markers[-1].start()])[-1]
    offers = {_SENTENCE_END.split(text[marker.end() :])[0].strip(" .*()$").lower() for marker in markers}
    if len(offers) > 1 or _DENIED.search(lead) or _ONE_OF_SEVERAL.search(lead):
        return None
    return text[markers[-1].end() :].rstrip("* ") or None


def claim(text: str) -> str:
    """A statement without its "Therefore," and its explanation, unless the explanation takes it back."""
    text = re.sub(r"^(?:(?:Therefore|Thus|Hence),?|So,) ", "", text)
    if _VERDICT.fullmatch(text):
        return verdict(text) or text
    match = _EXPLAINED.fullmatch(text)
    is_firm = match and not (_TAKES_BACK.search(match[2]) or UNSURE.search(match[2]))
    return match[1] if match and is_firm and not re.fullmatch(r"(?i)\W*(?:yes|no|true|false)\W*", match[1]) else text


def verdict(text: str) -> str | None:
    """The yes, no, true or false that opens the text, unless the rest takes it back."""
    if not (match := _VERDICT.fullmatch(text)):
        return None
    word, rest = match[1].lower(), _HEDGED_DETAIL.sub("", match[2])
    first, *reasons = opening(rest) or [rest]
    opposite = rf"\b{_OPPOSITE[word]}\b" + (_PLAIN_NO if word == "yes" else "")
    # A denial in a later sentence is about some detail, unless it stands alone.
    close = [first, *(sentence for sentence in reasons if len(sentence.split()) <= 6)]
    contradicts = word in _CONTRADICTS and any(map(_CONTRADICTS[word].search, close))
    return None if re.search(opposite, rest, re.I) or contradicts or UNSURE.search(rest) else word
