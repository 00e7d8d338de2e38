"""Chat templates, applied so that a row's text stays text."""

import copy
import re
from collections.abc import Callable, Container, Iterable
from itertools import accumulate
from typing import Any

from vlm_grpo.data.layouts.chat import Part, text_part
from vlm_grpo.errors import ConfigError
from vlm_grpo.records import Example, Message

# Put inside a special token that a row spells out. The two sides are tokenised apart, so they make ordinary tokens.
SEAM = "\U0010fffd"
PIECE = 2**14  # characters; tokenising takes hundreds of bytes for each


class Template:
    def __init__(self, processor: Any, placeholders: list[str], options: dict[str, Any]) -> None:
        self.processor = processor
        self.options = options
        self.typed_parts = hasattr(processor, "image_processor")
        # A copy, since loader threads use it while a reward may be changing the original's padding.
        self.tokenizer = copy.deepcopy(getattr(processor, "tokenizer", processor))
        self.tokenizer("")
        special = {token.content: at for at, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        # Tags such as <think> are part of an answer, even where the tokenizer calls them special.
        tags = {token for token in special if _is_answer_tag(token, special)} - {*placeholders}
        tags -= {self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token}
        self._control_ids = {at for token, at in special.items() if token not in tags}
        self._placeholders = _first_characters(placeholders)
        self._structure = [*(special.keys() - tags), *placeholders]
        self._special = _first_characters(self._structure)
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        self._markup = _first_characters([*special, *placeholders, *(token for token in added if token[0] in "<[")])
        self.with_tools: Callable[[Example], str] | None = None  # renders a prompt together with the tools on offer

    def prompt_text(self, example: Example) -> str:
        return self.with_tools(example) if self.with_tools else self.render(example.prompt)

    def render(self, prompt: list[Message] | str, add_generation_prompt: bool = True, **options: Any) -> str:
        """The prompt as text, with one placeholder per image. A plain string is taken as already templated."""
        if isinstance(prompt, str):
            return _add_seams(self._placeholders, prompt)
        if self.processor.chat_template is None and "chat_template" not in self.options:
            raise ConfigError(
                "The model has no chat template. Use its instruction-tuned version, give the rows a plain-string "
                """`prompt`, or pass --chat_template_kwargs '{"chat_template": "..."}'."""
            )
        messages = [{**message, "content": self._content(message["content"])} for message in prompt]
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False, **self.options | options
        )

    def as_text(self, parts: list[Part]) -> list[Part]:
        """A tool's output, in which not even a tag such as <think> or </tool_response> becomes a token."""
        return _seamed(self._markup, parts)

    def after_special_tokens(self, text: str) -> int:
        """Where the last one in rendered text ends, or 0. What follows has the same tokens with or without the rest."""
        return max((text.rfind(token) + len(token) for token in self._structure if token in text), default=0)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids: list[int] = []
        for number, piece in enumerate(text.split(SEAM)):
            ids += self.tokenizer(piece, add_special_tokens=add_special_tokens and number == 0)["input_ids"]
        return ids

    def is_far_over(self, text: str, tokens: int) -> bool:
        """Whether it has over twice as many tokens. Only as much of it is tokenised as it takes to tell."""
        pieces = (text[at : at + PIECE] for at in range(0, len(text) - PIECE, PIECE))
        return any(count > 2 * tokens for count in accumulate(len(self.tokenize(piece)) for piece in pieces))

    def decode(self, ids: Iterable[int]) -> str:
        """A completion's text, without the tokens that only structure a chat."""
        return self.tokenizer.decode([token for token in ids if token not in self._control_ids])

    def _content(self, content: str | list[Part]) -> str | list[Part]:
        parts = _seamed(self._special, [text_part(content)] if isinstance(content, str) else content)
        return parts if self.typed_parts else "".join(part["text"] for part in parts)


def _is_answer_tag(token: str, special: Container[str]) -> bool:
    """One of a pair such as <answer> and </answer>, unless it brackets an input; or a coordinate such as <loc0512>."""
    tag = re.fullmatch(r"</?(\w+)>", token)
    if not tag or re.search("im(g|age)|video|audio|vision|tool_res", tag[1]):
        return False
    is_known = re.fullmatch(r"think|answer|loc_?\d+", tag[1])
    return bool(is_known) or (f"<{tag[1]}>" in special and f"</{tag[1]}>" in special)


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the tokens."""
    alternatives = "|".join(re.escape(token) for token in tokens if len(token) > 1)
    return re.compile(f"(?={alternatives}).", re.DOTALL) if alternatives else re.compile("(?!)")


def _seamed(pattern: re.Pattern[str], parts: list[Part]) -> list[Part]:
    return [part | {"text": _add_seams(pattern, part["text"])} if part["type"] == "text" else part for part in parts]


def _add_seams(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: match[0] + SEAM, text)
