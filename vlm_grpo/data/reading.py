"""The rows of some shards in the canonical layout, each with its origin and what is wrong with it."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from vlm_grpo.data.arguments import DataArguments, flag_name
from vlm_grpo.data.files.formats import TABLE, WORKBOOK, file_format, reading
from vlm_grpo.data.files.sources import Shard
from vlm_grpo.data.layouts.answers import choice_golds
from vlm_grpo.data.layouts.choice_golds import GoldFormat
from vlm_grpo.data.layouts.columns import NONE, ColumnFlags, Roles, columns_found, filled, find_column, find_roles
from vlm_grpo.data.layouts.golds import as_text
from vlm_grpo.data.layouts.layout import Layout
from vlm_grpo.data.layouts.names import plain_name
from vlm_grpo.data.layouts.row_checks import backslash_faults, check_limits, content_faults, refuse_unread_options
from vlm_grpo.data.limits import MAX_ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LARGE
from vlm_grpo.data.meanings import evidence
from vlm_grpo.data.rows import LayoutError, RawRow, Row, batches, blamed_on, is_canonical
from vlm_grpo.errors import ConfigError, DataError

FIRST_ROWS = 1000  # the rows whose columns say what a file holds


@dataclass(frozen=True)
class ReadRow:
    row: Row
    origin: str
    fault: str | None
    size: int = 0  # bytes, roughly


class Reading:
    """Some shards, read once. `notes` then holds what the user is told at this and every later start."""

    def __init__(self, shards: list[Shard], args: DataArguments, flags_must_apply: bool) -> None:
        """A column flag holds for each shard that has the column. A validation set need not have it in any."""
        root = args.image_root and os.path.abspath(os.path.expanduser(args.image_root))
        if root and not os.path.isdir(root):
            raise ConfigError(f"--image_root {root} is not a folder. Give the one that the image paths start from.")
        self.shards, self._args, self._root = shards, args, root
        self._named = {name: role for role, names in args.columns.columns().items() for name in names}
        self._required = list(self._named) if flags_must_apply else []
        self.settings = (args.columns, root, args.encoding, args.gold_format, self._required)  # the cache's key
        self.notes: dict[str, Any] = {"warnings": [], "columns": {}, "evidence": {}, "rows": []}

    def __iter__(self) -> Iterator[ReadRow]:
        self._check_flags()
        for shard in self.shards:
            yield from self._read_shard(shard)

    def _raw_rows(self, shard: Shard) -> Iterator[RawRow]:
        named, warnings = frozenset(map(plain_name, self._named)), self.notes["warnings"]
        with reading(shard.name):
            yield from shard.rows(named, self._args.encoding, lambda text: warnings.append(f"{shard.name} {text}"))

    def _check_flags(self) -> None:
        missing = self._required
        for shard in self.shards:
            columns = _first_rows(self._raw_rows(shard))[1] if missing else ()
            missing = [name for name in missing if not find_column(name, columns)]
        for name in missing:
            flag = flag_name(self._named[name])
            raise DataError(f"--{flag} {name}: {shard.name} has no such column. {columns_found(columns)}")

    def _read_shard(self, shard: Shard) -> Iterator[ReadRow]:
        rest = self._raw_rows(shard)
        first, columns = _first_rows(rest)
        flags = self._args.columns.for_columns(columns)
        roles = find_roles(columns, flags)
        texts = [as_text(next(iter(filled(raw.values, roles.solution).values()), None)) or "" for raw in first]
        with blamed_on(shard.name):
            needs_gold = bool(columns) and _check_columns(columns, roles, flags)
            if needs_gold and not any((roles.options, roles.option_series, roles.answers, flags.options)):
                refuse_unread_options([raw.values for raw in first], texts)
        folders = tuple(filter(None, (self._root, shard.folder)))
        gold_format = GoldFormat(self._args.gold_format)
        is_table = isinstance(shard.content, Path) and file_format(shard.content) in (*TABLE, *WORKBOOK, ".txt")
        if (roles.options or roles.option_series) and not gold_format.given:
            golds = choice_golds((raw.values for raw in self._raw_rows(shard)), flags)
            gold_format = GoldFormat.surveyed(golds, has_types=not is_table)
        has_images = bool(roles.image or roles.image_series or flags.image_pattern)
        has_videos = bool(flags.video_pattern) or any(filled(raw.values, roles.video) for raw in first)
        layout = Layout(flags, folders, has_images, has_videos, gold_format, is_table, set(texts) == {"0", "1"})
        self.notes["columns"][shard.name] = _roles_played([raw.values for raw in first], roles, flags)
        counts, number = self.notes["evidence"].setdefault(shard.source, Counter()), -1
        for number, raw in enumerate(chain(first, rest)):
            origin = f"Row {number} of {shard.name}" + (f", line {raw.line}" if raw.line else "")
            yield (read := _read_row(raw, layout, origin, needs_gold))
            counts.update(evidence(read.row))
        self.notes["rows"].append((shard.source, number + 1))


def _first_rows(rows: Iterator[RawRow]) -> tuple[list[RawRow], tuple[str, ...]]:
    first = next(batches(rows, lambda raw: _weigh(raw.values), FIRST_ROWS), [])
    return first, tuple(dict.fromkeys(column for raw in first for column in raw.values))


def _weigh(value: object, depth: int = 6) -> int:
    """Roughly the bytes that a parsed value takes."""
    if isinstance(value, str | bytes):
        return len(value)
    if depth and isinstance(value, dict | list):
        return sum(_weigh(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return 8


def _roles_played(rows: list[dict[str, Any]], roles: Roles, flags: ColumnFlags) -> dict[str, list[str]]:
    """For `check`: the columns that play each role in any of these rows."""

    def filled_in(*role: tuple[str, ...]) -> list[str]:
        return list(dict.fromkeys(column for values in rows for column in filled(values, role)))

    played = {
        "question": filled_in(*roles.prompt, *roles.conversation, *roles.problem),
        "images": flags.columns()["image_pattern"] or [*filled_in(*roles.image), *roles.image_series],
        "videos": flags.columns()["video_pattern"] or filled_in(*roles.video),
        "options": filled_in(*roles.options) or [*roles.option_series],
        "gold": filled_in(*roles.solution),
        "accepted answers": filled_in(*roles.answers),
        "worked answer": filled_in(*roles.worked),
        "earlier turns": filled_in(*roles.system) + filled_in(*roles.history),
    }
    played["other"] = [it for it in dict.fromkeys(chain(*rows)) if it not in chain(*played.values())]
    return {role: columns for role, columns in played.items() if columns}


def _check_columns(columns: tuple[str, ...], roles: Roles, flags: ColumnFlags) -> bool:
    """Raise if the file lacks a role, and return whether each row must have a gold."""
    found = columns_found(columns)
    if not (roles.prompt or roles.conversation or roles.problem):
        raise DataError(
            "no column holds the question (problem, question, query, prompt, messages or conversations). Name it "
            f"with --problem_column. {found}"
        )
    if flags.solution == NONE or (roles.prompt and not (roles.solution or roles.answers)):  # TRL's prompts need no gold
        return False
    if not (roles.solution or roles.answers or roles.conversation):
        raise DataError(
            "no column holds the gold answer (solution, answer, ground_truth, reward_model or response). Name it with "
            f"--solution_column, or pass --solution_column none if the rewards need no gold. {found}"
        )
    return not is_canonical(columns)  # it was checked, by its own flags, before it was written


def _read_row(raw: RawRow, layout: Layout, origin: str, needs_gold: bool) -> ReadRow:
    if raw.fault:
        return ReadRow(Row(), origin, raw.fault)
    try:
        row = layout.read(raw.values)
        check_limits(row)
    except LayoutError as error:
        raise LayoutError(f"{origin}: {error}") from error
    except DataError as error:
        return ReadRow(Row(), origin, str(error))
    except RecursionError:  # a list that is written out in a cell
        return ReadRow(Row(), origin, f"it {ROW_TOO_DEEP}")
    if (size := _weigh(raw.values)) > MAX_ROW_BYTES:
        return ReadRow(Row(), origin, f"it {ROW_TOO_LARGE}")
    faults = content_faults(row, needs_gold) + backslash_faults(raw.values, find_roles(tuple(raw.values), layout.flags))
    return ReadRow(row, origin, " Also, ".join(faults) or None, size)
