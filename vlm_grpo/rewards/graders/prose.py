"""Reading an answer from plain prose, to tell what a model knows from how it writes. No reward uses this."""

import re

from vlm_grpo.rewards.graders.answer import MAX_ANSWER, outside_think, undecorate
from vlm_grpo.rewards.graders.sentence import ALTERNATIVES, DOUBT
from vlm_grpo.rewards.graders.statements import UNSURE, final_statement, verdict

_TAG = re.compile(r"</?answer>")
_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])\s+|(?<=[\d)][.!?])\s+|(?<=。)|\n+")
_COPULA = re.compile(r" (?:is|are|was|were|equals|would be|appears to be):? ")
_FILLER = {"the", "a", "an", "is", "are", "was", "were", "there", "it", "one", "in", "of", "has", "so", "therefore"}


def prose_readings(completion: str, question: str, in_think: bool = False) -> list[str]:
    """What the completion may be giving as its answer, each for a grader to read as if it stood in answer tags."""
    text = _TAG.sub(" ", outside_think(completion, in_think)).strip()[-MAX_ANSWER:]
    sentences = [each for each in _SENTENCE_END.split(text) if each.strip()]
    if not sentences:
        return []
    if word := verdict(text):
        return [word]
    stated, asked = final_statement(text), _words(question)
    # With no conclusion, the last sentence counts. A short reply may open with its answer, in the question's words.
    first = sentences[0 if len(sentences) <= 3 else -1]
    likeliest = max(sentences[-1], first, key=lambda each: len(_words(each) & asked - _FILLER))
    sentence = undecorate(_SENTENCE_END.split(stated)[0] if stated else likeliest)
    readings = [sentence]
    if not any(pattern.search(sentence) for pattern in (DOUBT, ALTERNATIVES, UNSURE)):
        new_words = [word for word in sentence.split() if word.lower().strip(",:") not in asked | _FILLER]
        readings += [_COPULA.split(sentence)[-1], " ".join(new_words)]  # "The green bar is the shortest" adds "green"
    return list(dict.fromkeys(filter(None, readings)))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
