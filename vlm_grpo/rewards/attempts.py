"""TRL's keyword arguments, turned into one record per completion."""

import re
from contextlib import suppress
from dataclasses import dataclass
from operator import length_hint
from typing import Any

from vlm_grpo.data.layouts.golds import as_value, is_blank
from vlm_grpo.data.layouts.options import KIND, options_in, parse_options
from vlm_grpo.errors import DataError
from vlm_grpo.markers import is_thinking, opening_of, text_of

_OPEN_ANSWER = re.compile(r"<answer>(?!.*</answer>)|\\boxed\{(?![^}]*\})|\Z", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Attempt:
    """One completion, with the columns of its row."""

    text: str
    in_think: bool  # the prompt has left a think block open
    columns: dict[str, Any]
    opening: str = ""  # what the prompt has written of the turn before `text`, from its first tag on


def split_attempts(completions: list[Any], keywords: dict[str, Any]) -> list[Attempt]:
    """A list with one entry per completion is a column. Equal completions of one row share one `Attempt`."""
    lists = {name: each for name, each in keywords.items() if isinstance(each, list) and len(each) == len(completions)}
    # A group's completions hold the very same objects in their row's columns. Of their ids, only the count is read.
    marks = [map(length_hint if name == "completion_ids" else id, each) for name, each in lists.items()]
    known: dict[tuple[Any, ...], Attempt] = {}
    attempts = []
    for at, (completion, *row) in enumerate(zip(completions, *marks, strict=True)):
        text, was_parsed = completion_text(completion), bool(_last_turn(completion).get("reasoning_content"))
        key = (text, was_parsed, *row)
        if key not in known:
            columns = keywords | {name: each[at] for name, each in lists.items()}
            opening, begun = ("", "") if was_parsed else _opening(columns)
            known[key] = Attempt(begun + text, is_thinking(opening), columns, opening)
        attempts.append(known[key])
    return attempts


def completion_text(completion: Any) -> str:
    turn = _last_turn(completion)
    # Where the tokenizer has a response schema, TRL moves the think block to a field of its own.
    reasoning = turn.get("reasoning_content")
    return (f"<think>{reasoning}</think>" if reasoning else "") + text_of(turn)


def read_choices(columns: dict[str, Any]) -> tuple[str, ...]:
    """The options' texts in letter order. TRL's trainer passes a column as the data has it."""
    for name in ("choices", "options"):
        with suppress(DataError):  # it holds something else
            if not is_blank(value := as_value(columns.get(name))):
                return tuple(parse_options(name, value).values())
    return ()


def row_choices(columns: dict[str, Any], gold: str) -> tuple[str, ...]:
    """The row's options, or else those that its question lists, with their labels, if the gold names one of them."""
    if choices := read_choices(columns):
        return choices
    options = options_in(question_text(columns))
    label = re.match(rf"(?:(?i:the answer is):? )?(?:{KIND} )?\(?(\w)(?:$|[).:,](?!\d))", gold)
    texts = [text.casefold().rstrip(" .") for text in options.values()]
    # Beside numbered statements, a bare number may as well be a value.
    is_named = (label and label[1].upper() in options and not gold.isdigit()) or gold.casefold() in texts
    return tuple(f"{label}. {text}" for label, text in options.items()) if is_named else ()


def question_text(columns: dict[str, Any]) -> str:
    """The bare question where the row has one, or else the prompt's last user turn."""
    if named := next((columns[name] for name in ("problem", "question") if columns.get(name)), None):
        return str(named)
    prompt = columns.get("prompts") or columns.get("prompt")
    if isinstance(prompt, list):
        prompt = [turn for turn in prompt if isinstance(turn, dict) and turn.get("role") == "user"]
    return text_of(_last_turn(prompt))


def _last_turn(turns: Any) -> dict[str, Any]:
    if isinstance(turns, list):
        turns = turns[-1] if turns else ""
    return turns if isinstance(turns, dict) else {"role": "assistant", "content": turns}


def _opening(columns: dict[str, Any]) -> tuple[str, str]:
    """The prompt's part of the turn, cut before an answer that it leaves open. A closed one earns the model nothing."""
    prompt = columns.get("prompts") or columns.get("prompt")
    last = _last_turn(prompt)
    written = text_of(last) if last.get("role") == "assistant" else ""
    opening = opening_of(str(columns.get("rendered_prompt") or written), written if isinstance(prompt, list) else "")
    cut = next(_OPEN_ANSWER.finditer(opening)).start()
    return opening[:cut], opening[cut:]
