"""Chat templates, applied so that a row's text stays text."""

import copy
import re
from collections.abc import Callable, Container, Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from vlm_grpo.data.layouts.chat import Part, text_part
from vlm_grpo.errors import ConfigError
from vlm_grpo.markers import BOXES, END_THINK, THINK, THOUGHTS, instructions, opening_words, with_think_tags
from vlm_grpo.records import Example, Message

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase
Offer = Callable[[list[Message]], str]  # renders a prompt together with the tools on offer

# Put inside a special token that a row spells out. The two sides are tokenised apart, so they make ordinary tokens.
SEAM = "\U0010fffd"
# A made-up exchange, from whose rendering the template's own text is learnt.
MARK = "zq7marker"
QUESTION: Message = {"role": "user", "content": "?"}
PIECE = 2**14  # characters; tokenising takes hundreds of bytes for each


class Template:
    def __init__(self, processor: Processor, placeholders: list[str], options: dict[str, Any]) -> None:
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
        markers = "".join(marker for pair in (*THOUGHTS.values(), *BOXES.values()) for marker in pair)
        self._control_ids = {at for token, at in special.items() if token not in tags and token not in markers}
        self._placeholders = _first_characters(placeholders)
        self._structure = [*(special.keys() - tags), *placeholders]
        self._special = _first_characters(self._structure)
        added = {THINK, END_THINK, *(token.content for token in self.tokenizer.added_tokens_decoder.values())}
        self._markup = _first_characters([*special, *placeholders, *(token for token in added if token[0] in "<[")])
        self.with_tools: Callable[[Example], Offer | None] | None = None

    def for_prompt(self, prompt: list[Message] | str) -> "Template":
        """With the chat template's thinking turned on if the prompt has a think block, unless the user has set that."""
        return self.thinking if THINK in instructions(prompt) + with_think_tags(opening_words(prompt)) else self

    @cached_property
    def thinking(self) -> "Template":
        thinking = copy.copy(self)
        if "enable_thinking" in str(self.chat_template):
            thinking.options = {"enable_thinking": True} | self.options
        return thinking

    @property
    def chat_template(self) -> str | None:
        return self.options.get("chat_template", self.processor.chat_template)

    @cached_property
    def after_question(self) -> str:
        """What ends the user's turn and begins the model's, up to any think block."""
        after = self.render([QUESTION | {"content": MARK}]).partition(MARK)[2]
        return re.split("</?think>", with_think_tags(after))[0].strip()

    @cached_property
    def around_answer(self) -> tuple[str, str]:
        """The white space that the chat template puts before an answer (SmolVLM has one), and the text after it."""
        before, _, after = self.render([QUESTION, {"role": "assistant", "content": MARK}]).partition(MARK)
        gap = before.removeprefix(self.render([QUESTION]))
        return gap if gap.isspace() else "", after

    def render(self, prompt: list[Message] | str, add_generation_prompt: bool = True, **options: Any) -> str:
        """The prompt as text, with one placeholder per image. A plain string is taken as already templated."""
        if isinstance(prompt, str):
            return _add_seams(self._placeholders, prompt)
        if self.chat_template is None:
            raise ConfigError(
                "The model has no chat template. Use its instruction-tuned version, give the rows a plain-string "
                """`prompt`, or pass --chat_template_kwargs '{"chat_template": "..."}'."""
            )
        messages = [{**message, "content": self._content(message["content"])} for message in prompt]
        text = self.processor.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False, **self.options | options
        )
        return self.in_own_markers(text)

    def in_own_markers(self, text: str) -> str:
        """While its thinking is on, a model reasons between markers of its own, if it has some."""
        for opener, closer in THOUGHTS.values():
            if self.options.get("enable_thinking") and closer in str(self.chat_template):
                text = text.replace(THINK, opener).replace(END_THINK, closer)
        return text

    def without_structure(self, text: str) -> str:
        """A row's text, in which only the tags of an answer become tokens."""
        return _add_seams(self._special, with_think_tags(text))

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
        """A completion's text, without the tokens that only structure a chat, and with its reasoning in <think>."""
        return with_think_tags(self.tokenizer.decode([token for token in ids if token not in self._control_ids]))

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
