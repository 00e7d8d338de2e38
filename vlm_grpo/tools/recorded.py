"""A conversation with tool calls that a data set recorded, as the tokens that a live episode would have had."""

import json
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from os.path import commonprefix

from vlm_grpo.data.layouts.chat import marked_text, text_part
from vlm_grpo.data.layouts.conversation import without_nulls
from vlm_grpo.errors import DataError
from vlm_grpo.families import Family
from vlm_grpo.families.prompting import continuation
from vlm_grpo.families.template import Offer
from vlm_grpo.markers import END_THINK, THINK, opening_of
from vlm_grpo.records import Completion, Example, Message, Turn
from vlm_grpo.tools.dialects import UNREADABLE, Dialect, Schemas, choose_dialect
from vlm_grpo.tools.environments import ToolError
from vlm_grpo.tools.replies import reply_span
from vlm_grpo.tools.results import ToolResult, parts_of
from vlm_grpo.tools.toolbox import Toolbox


class Recordings:
    """Makes the family's prompts describe the tools of the flags, or else those of a row's `tools` column."""

    def __init__(self, family: Family, flags: object) -> None:
        self.family, self.toolbox = family, Toolbox.of(flags)
        self.toolbox.attach(family)
        if not self.toolbox:
            family.template.with_tools = self._offer

    @cached_property
    def dialect(self) -> Dialect:
        if self.toolbox:
            return self.toolbox.rules.dialect
        return choose_dialect(self.family.template, self.toolbox.flags.tool_call_format)

    def completion(self, example: Example, stop_ids: Collection[int]) -> Completion:
        """Of `example.episode`. Only the assistant's turns have a loss."""
        runs = [list(run) for _, run in groupby(example.episode, lambda message: message["role"])]
        roles = [message["role"] for run in runs for message in (run[:1] if run[0]["role"] == "tool" else run)]
        if roles != ["assistant", "tool"] * (len(roles) // 2) + ["assistant"]:
            raise DataError(
                f"{example.origin}: after the user, the turns are {', '.join(roles)}. The assistant and its tools must "
                "alternate, with the assistant first and last."
            )
        turns: list[Turn] = []
        dialect = self.dialect.for_prompt(example.prompt)
        for (message,), answers in zip(runs[::2], [*runs[1::2], []], strict=True):
            names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
            if answers and len(answers) != len(names):
                raise DataError(
                    f"{example.origin}: a turn has {len(names)} tool call(s) and {len(answers)} result(s). Give one "
                    "result for each entry of `tool_calls`."
                )
            ids = _turn_ids(dialect, example, message, not turns, stop_ids)
            try:
                results = [ToolResult.of(parts_of(answer), f"{example.origin}: a tool") for answer in answers]
                results = [replace(result, name=name) for result, name in zip(results, names, strict=False)]
                reply = reply_span(self.family, dialect, example, results, stop_ids) if answers else None
            except ToolError as error:
                raise DataError(str(error)) from error
            turns.append(Turn(ids, None, reply))
        return Completion(turns, truncated=False)

    def _offer(self, example: Example) -> Offer | None:
        schemas = [] if isinstance(example.prompt, str) else _own_tools(example)
        return partial(self.dialect.for_prompt(example.prompt).render, tools=schemas) if schemas else None


def _turn_ids(
    dialect: Dialect, example: Example, message: Message, is_first: bool, stop_ids: Collection[int]
) -> list[int]:
    """What the model writes after the generation prompt, up to the token that it stops on."""
    template, context, before = dialect.template, dialect.context(is_first), dialect.prefix(is_first)
    # To a template, an empty text part counts as content, and it would write a line break after it.
    message = message | {"content": [part for part in parts_of(message) if part.get("text") != ""]}
    if any(part["type"] != "text" for part in message["content"]):
        raise DataError(f"{example.origin}: an assistant's turn has an image. Move it to a tool's turn.")
    thought = (message.get("reasoning_content") or "").strip()
    after = dialect.render([*context, message], add_generation_prompt=False)
    if thought and after == dialect.render([*context, message | {"reasoning_content": ""}], (), False):
        message["content"] = [text_part(f"{THINK}{thought}{END_THINK}\n"), *message["content"]]
        after = dialect.render([*context, message], add_generation_prompt=False)
    if after.startswith(before):
        ids = template.tokenize(after[len(before) :].rstrip())
    else:  # the generation prompt has opened or closed a think block that a finished turn does not show
        has_thought = bool(thought) or END_THINK in marked_text(message)
        lead = continuation(template, example, opening_of(before), THINK * has_thought)
        ids = template.tokenize(after.rstrip())
        ids = template.tokenize(lead) + ids[len(commonprefix([template.tokenize(before), ids])) :]  # type: ignore[type-var]
    if ids and (ids[-1] in stop_ids or ids[-1] in template.tokenizer.all_special_ids):
        return ids
    return [*ids, template.tokenizer.eos_token_id]


def _own_tools(example: Example) -> Schemas:
    """A `tools` column in a row with no tool call may mean anything, so there it counts only if it holds schemas."""
    tools = example.columns.get("tools") or []
    try:
        schemas = json.loads(tools) if isinstance(tools, str) else without_nulls(tools)
        schemas = [each if "function" in each else {"type": "function", "function": each} for each in schemas]
        if all(isinstance(each["function"]["name"], str) and "parameters" in each["function"] for each in schemas):
            return schemas
    except UNREADABLE:
        pass
    if not example.episode:
        return []
    raise DataError(
        f"{example.origin}: `tools` is {tools!r:.80}. Give a list of JSON schemas, each with a `name` and "
        "`parameters`, or name the tools with --tools or --environment."
    )
