"""How tools, calls and results are written for a model: as its chat template does, or else in the Hermes style."""

import copy
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any, Self

from jinja2 import TemplateError

from vlm_grpo.data.layouts.chat import text_part
from vlm_grpo.errors import ConfigError
from vlm_grpo.families.template import MARK, QUESTION, Template
from vlm_grpo.markers import THINK, is_thinking, opening_of
from vlm_grpo.records import Message
from vlm_grpo.tools.environments import Schema
from vlm_grpo.tools.results import joined, parts_of, plain

Schemas = Sequence[Schema]
ResponseTemplate = dict[str, Any]  # how Transformers parses a turn

# What the template writes after a call is found by rendering a made-up exchange with and without the results.
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE = {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": PARAMETERS}}
PROBE_RESULT: Message = {"role": "tool", "name": "probe_tool", "content": "."}
UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError, TemplateError)
LOOKAHEAD = r"(?=[\s\S]*?"  # with which a parser finds a thought that only its closing tag marks
JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
THOUGHT_OR_CALL = re.compile(
    rf'<think>.*?(?:</think>|\Z)|\n?<tool_call>(?P<call>(?:{JSON_STRING}|[^"])*?)</tool_call>\s*', re.DOTALL
)

HERMES = """# Tools

You can call these functions:
<tools>
{}
</tools>

To call one, write its name and arguments as JSON, and end your turn. The result comes back in the next turn.
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""

logger = logging.getLogger(__name__)


@dataclass
class Dialect(ABC):
    template: Template

    @abstractmethod
    def render(self, messages: Sequence[Message], tools: Schemas = (), add_generation_prompt: bool = True) -> str: ...

    @abstractmethod
    def _parse(self, ids: list[int], tools: Schemas, is_first: bool) -> Message: ...

    def for_prompt(self, prompt: list[Message] | str) -> Self:
        """Every turn of an episode is written as its prompt is, with thinking on or off."""
        return replace(self, template=self.template.for_prompt(prompt))

    def read(self, ids: list[int], tools: Schemas, is_first: bool) -> Message:
        """A turn as a message of plain values. As in TRL, one with a malformed call is just text."""
        with suppress(*UNREADABLE):
            message = self._parse(ids, tools, is_first)
            for call in (each["function"] for each in message.get("tool_calls") or ()):
                if not isinstance(call["name"], str):
                    raise TypeError
                call["arguments"] = call.get("arguments") or {}
                with suppress(TypeError, ValueError):  # as OpenAI's API has them, in a string
                    call["arguments"] = json.loads(call["arguments"])
            message["content"] = message.get("content") or ""
            return plain(message, allow_nan=False)
        return {"role": "assistant", "content": self.template.decode(ids)}

    def reply(self, results: Sequence[Message]) -> str:
        """All that stands between a turn's stop token and the next turn, with one placeholder per image."""
        exchange = _exchange([self._as_text(result) for result in results])
        _, found, closing = self.render(exchange[:2], add_generation_prompt=False).rstrip().partition(MARK)
        following = self.render(exchange).partition(MARK)[2]
        if not found or not following.startswith(closing):
            raise ValueError("the template writes a call in another way once its result follows")
        return following[len(closing) :]

    def context(self, is_first: bool) -> list[Message]:
        """What a turn follows, with nothing of a real episode in it."""
        return [QUESTION] if is_first else _exchange([PROBE_RESULT])

    def prefix(self, is_first: bool) -> str:
        """The parser must see what the template has begun, such as <think>. It must not see what a tool wrote."""
        return self.render(self.context(is_first))

    def begins_thinking(self, is_first: bool) -> bool:
        return is_thinking(opening_of(self.prefix(is_first)))

    def _as_text(self, result: Message) -> Message:
        name, *parts = self.template.as_text([text_part(result["name"]), *parts_of(result)])
        return result | {"name": name["text"], "content": parts}


@dataclass
class Native(Dialect):
    """The chat template's own, read back by one of the response templates of Transformers."""

    response_template: ResponseTemplate

    def render(self, messages: Sequence[Message], tools: Schemas = (), add_generation_prompt: bool = True) -> str:
        return self.template.render(list(messages), add_generation_prompt, **({"tools": list(tools)} if tools else {}))

    def _parse(self, ids: list[int], tools: Schemas, is_first: bool) -> Message:
        return self._parse_text(self.template.tokenizer.decode(ids), self.prefix(is_first), tools)

    def _parse_text(self, text: str, prefix: str, tools: Schemas) -> Message:
        tokenizer = self.template.tokenizer
        message = tokenizer.parse_response(text, self.response_template, prefix=prefix, tools=list(tools))
        return message | {"content": (message.get("content") or "").removesuffix(tokenizer.eos_token)}

    def works(self, placeholder: str) -> bool:
        """Whether the template writes tools, calls and results, and the parser reads its calls back. It may raise."""
        parts = [text_part("its result"), *[{"type": "image"}] * bool(placeholder)]
        question, call, result = _exchange([PROBE_RESULT | {"content": parts}])
        written = self.render([question, call], add_generation_prompt=False)
        begun, reply = commonprefix([written, self.render([question])]), self.reply([result])
        read = self._parse_text(written[len(begun) :], begun, [PROBE])["tool_calls"]
        is_read = [each["function"] for each in read] == [call["tool_calls"][0]["function"]]
        return (
            is_read and "its result" in reply and placeholder in reply and "A tool." in self.render([question], [PROBE])
        )


class Hermes(Dialect):
    """For any template: the tools are described in the system turn, calls are JSON in tags, and the user replies."""

    def render(self, messages: Sequence[Message], tools: Schemas = (), add_generation_prompt: bool = True) -> str:
        turns: list[Message] = []
        for at, message in enumerate(messages):
            parts = parts_of(message)
            if message["role"] == "tool":
                parts = [text_part("<tool_response>\n"), *parts, text_part("\n</tool_response>")]
                if at and messages[at - 1]["role"] == "tool":
                    parts = [*turns.pop()["content"], text_part("\n"), *parts]
            for call in message.get("tool_calls") or ():
                written = json.dumps({key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False)
                gap = "\n" if any(part.get("text") for part in parts) else ""
                parts = [*parts, text_part(f"{gap}<tool_call>\n{written}\n</tool_call>")]
            turns.append({"role": "user" if message["role"] == "tool" else message["role"], "content": parts})
        if tools:
            described = HERMES.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
            if turns[0]["role"] == "system":
                turns[0]["content"] = [*turns[0]["content"], text_part(f"\n\n{described}")]
            elif self._has_system_turn:
                turns.insert(0, {"role": "system", "content": [text_part(described)]})
            else:
                turns[0]["content"] = [text_part(f"{described}\n\n"), *turns[0]["content"]]
        return self.template.render(
            [turn | {"content": joined(turn["content"])} for turn in turns], add_generation_prompt
        )

    def _parse(self, ids: list[int], tools: Schemas, is_first: bool) -> Message:
        """A call that the model only thinks about is not made."""
        begun = THINK * self.begins_thinking(is_first)
        text = begun + self.template.decode(ids)
        written = [match["call"] for match in THOUGHT_OR_CALL.finditer(text) if match["call"] is not None]
        calls = [{"type": "function", "function": json.loads(call)} for call in written]
        said = THOUGHT_OR_CALL.sub(lambda match: match[0] * (match["call"] is None), text)
        message = {"role": "assistant", "content": said.removeprefix(begun)}
        return message | {"tool_calls": calls} if calls else message

    @cached_property
    def _has_system_turn(self) -> bool:
        with suppress(TemplateError):
            return MARK in self.template.render([{"role": "system", "content": MARK}, QUESTION])
        return False


def choose_dialect(template: Template, call_format: str, needs: str = "") -> Dialect:
    """`needs` is the image placeholder, if it is known that a tool returns images."""
    if call_format == "auto":
        for response_template in _response_templates(template):
            with suppress(*UNREADABLE):
                if (native := Native(template, _keeping_values(response_template))).works(needs):
                    return native
        logger.info("The chat template has no tool calling that fits, so calls are written as JSON in <tool_call>.")
    hermes = Hermes(template)
    try:
        hermes.reply([PROBE_RESULT])
    except ConfigError:
        raise
    except UNREADABLE as error:
        raise ConfigError(
            f"The chat template cannot write a conversation of several turns: {error}. Pass another, as "
            """--chat_template_kwargs '{"chat_template": "..."}'."""
        ) from error
    return hermes


def _keeping_values(response_template: ResponseTemplate) -> ResponseTemplate:
    """The published parsers trim an argument's text, and take a tag inside it for the end of a call or a thought."""
    response_template = copy.deepcopy(response_template)
    calls = response_template["fields"].get("tool_calls", {})
    options, value = calls.get("content_args", {}), JSON_STRING
    if "tag_pattern" in options:  # the chat template writes one line break on each side
        options["tag_pattern"] = options["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
        value = re.sub(r"\?P<\w+>", "?:", options["tag_pattern"])
        options.get("value_parser", {}).setdefault("args", {})["strip"] = False
        thought = response_template["fields"].get("reasoning_content", {})
        if LOOKAHEAD in thought.get("open_pattern", ""):  # \G keeps it from being tried again at every character
            thought["open_pattern"] = r"\G" + thought["open_pattern"].replace(LOOKAHEAD, rf"(?=(?>{value}|[\s\S])*?")
    elif "string_delims" in options:
        value = "|".join(".*?".join(map(re.escape, pair)) for pair in options["string_delims"])
    if close := calls.pop("close_pattern", None) or re.escape(calls.pop("close", "")):
        calls["close_pattern"] = f"(?:{value})(*SKIP)(*FAIL)|{close}"
    return response_template


def _response_templates(template: Template) -> Iterator[ResponseTemplate]:
    """The model's own, TRL's for its chat template, and those of the common styles, for a template that was edited."""
    from trl import chat_template_utils as known

    if own := getattr(template.tokenizer, "response_template", None):
        yield own
    found = SimpleNamespace(chat_template=template.chat_template)
    with suppress(ValueError):
        yield known.add_response_schema(found).response_template
    yield from (known.qwen3_template, known.qwen3_5_template, known.gemma4_template, known.glm4moe_template)


def _exchange(results: Sequence[Message]) -> list[Message]:
    """A question, a turn that calls these tools, and their results. The last call holds the mark."""
    calls: list[dict[str, Any]] = [
        {"type": "function", "id": f"call{at:05}", "function": {"name": result["name"], "arguments": {}}}
        for at, result in enumerate(results)
    ]
    calls[-1]["function"]["arguments"] = {"key": MARK}
    answered = [result | {"tool_call_id": call["id"]} for result, call in zip(results, calls, strict=True)]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *answered]
