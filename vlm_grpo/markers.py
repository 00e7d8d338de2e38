"""How each family marks its reasoning and its answer. All other code knows only <think>, <answer> and \\boxed{}."""

import re

from vlm_grpo.records import Message

THINK, END_THINK, ANSWER = "<think>", "</think>", "<answer>"
THOUGHTS = {"Gemma 4": ("<|channel>thought\n", "<channel|>"), "Mistral": ("[THINK]", "[/THINK]")}
BOXES = {"GLM": ("<|begin_of_box|>", "<|end_of_box|>")}


def with_think_tags(text: str) -> str:
    for opener, closer in THOUGHTS.values():
        text = text.replace(opener, THINK).replace(closer, END_THINK)
    return text


def with_boxed(text: str) -> str:
    for opener, closer in BOXES.values():
        text = text.replace(opener, "\\boxed{").replace(closer, "}")
    return text


def opening_words(prompt: list[Message] | str) -> str:
    return text_of(prompt[-1]) if isinstance(prompt, list) and is_begun(prompt) else ""


def is_begun(turns: list[Message]) -> bool:
    """A final assistant turn is the start of the model's own."""
    return len(turns) > 1 and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls")


def opening_of(rendered: str, words: str = "") -> str:
    """What a rendered prompt, which ends with the opening `words`, has written of the turn, from its first tag on."""
    if THINK not in (words := with_think_tags(words).lstrip()):
        before = with_think_tags(rendered).removesuffix(words).rstrip()
        words = "".join(filter(before.endswith, (THINK, END_THINK))) + words
    return found[0] if (found := re.search(r"(?:</?think>|<answer>|\\boxed\{).*", words, re.DOTALL)) else ""


def is_thinking(opening: str) -> bool:
    return opening.rfind(THINK) > opening.rfind(END_THINK)


def instructions(prompt: list[Message] | str) -> str:
    """The text in which a prompt may ask for tags. Those that end a templated text are the template's own."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    asking = [text_of(turn) for turn in turns if turn["role"] in ("system", "user")]
    thought, opened, rest = (text := with_think_tags("\n".join(asking))).rpartition(THINK)
    return thought if opened and thought.endswith("\n") and rest.strip() in ("", END_THINK) else text


def text_of(turn: Message) -> str:
    content = turn.get("content")
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return "" if content is None else str(content)
