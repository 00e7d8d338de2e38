"""Gold answers as text, whatever type and wrapping the data gave them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that the gold 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | tuple | dict | bytes):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def as_text(value: Any) -> str | None:
    """A cell as the text that it stands for; None for an empty one."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if is_blank(value):
        return None
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if isinstance(value, dict) and "ground_truth" in value:  # verl's `reward_model`
        return as_text(value["ground_truth"])
    if isinstance(value, list | tuple):
        if len(value) == 1 and isinstance(value[0], str):
            return as_text(value[0])
        if isinstance(value[-1], dict) and value[-1].get("role") == "assistant":  # TRL's `completion`
            content = value[-1].get("content")
            return as_text(
                "".join(part.get("text") or "" for part in content) if isinstance(content, list) else content
            )
    if isinstance(value, bool | float | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def as_value(cell: Any) -> Any:
    """The list or mapping that a cell holds, also where it is written out as JSON, or as Python or NumPy print it."""
    if not isinstance(cell, str):
        return cell.tolist() if hasattr(cell, "tolist") else list(cell) if isinstance(cell, tuple) else cell
    if not (text := cell.strip()).startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=WrittenFloat)
    if len(text) > 100_000:  # Python's parser needs far more memory than its text
        return cell
    if re.fullmatch(rf"\[(?:\s*{QUOTED})+\s*]", text):  # no commas, so Python would join the texts
        text = f"[{','.join(re.findall(QUOTED, text))}]"
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # the parser raises many types
        return ast.literal_eval(text)
    return cell


def bare_gold(text: str | None) -> str | None:
    """The gold without its reasoning and its <answer> wrapper."""
    if text is None:
        return None
    before, closed, after = text.rpartition("</think>")
    if closed:
        text = after if after.strip() else before.partition("<think>")[0]
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    elif "\n#### " in text and "\n" not in (last := text.rpartition("\n#### ")[2]):  # GSM8K's last line
        text = last
    return text.strip() or None


def leads_to(worked: str, gold: str, has_options: bool) -> bool:
    """Whether `worked` explains `gold`, and is not a rival gold."""
    if f"\\boxed{{{gold}}}".replace(" ", "") in worked.replace(" ", ""):
        return True
    more_words = len(worked.split()) - len(gold.split())
    if more_words >= 3 and re.search(rf"(?<!\w){re.escape(gold)}(?!\w)", worked, re.IGNORECASE):
        return True
    # An explanation need not name the option's letter or place, nor spell the gold alike; but it may state another.
    stated = re.findall(r"(?:\\boxed\{|answer is:? )(-?\d+)(?:\}|\.?$)", worked)[-1:]
    states_another = bare_gold(worked) != worked or (stated and gold.isdecimal() and not has_options)
    is_prose = more_words >= (2 if has_options else 12) or len(worked) > len(gold) + 100
    return is_prose and not states_another
