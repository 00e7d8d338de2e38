"""Rows as the trainer takes them, with their images decoded on demand."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

from datasets import Dataset, Image, List
from datasets import Video as VideoFeature

from vlm_grpo.data.images import open_images
from vlm_grpo.data.layouts.answers import choice_golds, read_gold
from vlm_grpo.data.layouts.chat import as_turns, parts_of, read_turn, unmarked
from vlm_grpo.data.layouts.choice_golds import SURVEYED_ROWS, GoldFormat
from vlm_grpo.data.layouts.columns import ColumnFlags, columns_found, filled, find_roles
from vlm_grpo.data.layouts.golds import as_text, bare_gold, is_blank
from vlm_grpo.data.layouts.layout import Layout
from vlm_grpo.data.layouts.row_checks import check_limits
from vlm_grpo.data.meanings import MEANINGS, READ_AS, decide, evidence, form_of
from vlm_grpo.data.prompts import PromptStyle, build_prompt
from vlm_grpo.data.rows import OPTIONAL, ORIGIN, LayoutError, Row, blamed_on, is_canonical
from vlm_grpo.data.video import Video
from vlm_grpo.errors import DataError
from vlm_grpo.records import Example, Message

LISTS = ("choices", "answers")
NOT_FOR_REWARDS = ("prompt", "image", "images")  # the trainer passes its own
IN_MEMORY = Layout(in_memory=True)


class Examples:
    """A data set as a sequence of `Example`s. It can be pickled, for loader workers."""

    def __init__(self, dataset: Any, style: PromptStyle | None = None, trained: "Examples | None" = None) -> None:
        """A validation set is given the rows that are `trained` on, which say what its ambiguous golds mean."""
        self.dataset = _undecoded(dataset) if _is_plain(dataset) else dataset
        self.style, self._trained = style or PromptStyle(), trained

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        example = _read_example(self.dataset[index], index, self.style, self._layout)
        return replace(example, columns=self._with_meaning(example.columns))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @property
    def column_names(self) -> list[str]:
        return list(self.dataset.column_names if _is_plain(self.dataset) else self.dataset[0] if len(self) else [])

    @cached_property
    def _layout(self) -> Layout:
        """Rows that `load_rows` has not read may give their golds as indices."""
        roles = find_roles(tuple(self.column_names), ColumnFlags())
        if ORIGIN in self.column_names or not (roles.options or roles.option_series):
            return IN_MEMORY
        golds = choice_golds((self.dataset[index] for index in range(len(self))[:SURVEYED_ROWS]), ColumnFlags())
        return replace(IN_MEMORY, gold_format=GoldFormat.surveyed(golds))

    def reward_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row's position, and the columns that rewards get, with its origin. No image is opened."""
        if _is_plain(self.dataset) and ORIGIN in self.column_names and is_canonical(self.column_names):
            media = [name for name in ("images", *OPTIONAL) if name in self.column_names]
            yield from enumerate(map(self._with_meaning, self.dataset.remove_columns(media)))
            return
        for at, values, row in self._rows():
            own = {"problem": row.problem, ORIGIN: values.get(ORIGIN) or f"Row {at}"}
            yield at, self._with_meaning(_reward_columns(values, row) | own)

    def _rows(self) -> Iterator[tuple[int, dict[str, Any], Row]]:
        is_stored = _is_plain(self.dataset) or isinstance(self.dataset, list)  # to make every row may take an epoch
        for index in range(0, len(self), 1 if is_stored else len(self) // SURVEYED_ROWS + 1):
            with suppress(DataError):  # it is reported where the row is used
                yield index, (values := self.dataset[index]), self._layout.read(values)

    def _with_meaning(self, columns: dict[str, Any]) -> dict[str, Any]:
        """`load_rows` decides for each source. Other rows are surveyed once a gold turns out to be ambiguous."""
        is_open = READ_AS not in columns and form_of(bare_gold(as_text(columns.get("solution"))) or "") in MEANINGS
        return columns | {READ_AS: min(self._meanings)} if is_open and any(self._meanings) else columns

    @cached_property
    def _meanings(self) -> set[str]:
        if READ_AS in self.column_names or (ORIGIN in self.column_names and self._trained is None):
            return set(self.column(READ_AS)) if READ_AS in self.column_names else {""}
        counts = Counter(each for _, _, row in self._rows() for each in evidence(row))
        return {decide(counts, self._trained._meanings if self._trained else ())}

    def column(self, name: str) -> list[Any]:
        """One value per row, with no image decoded. `solution` is each row's gold, whichever column holds it."""
        if name == "solution" and not (_is_plain(self.dataset) and is_canonical(self.column_names)):
            return [self._layout.read(self.dataset[index]).solution for index in range(len(self))]
        if name not in self.column_names:
            raise DataError(f"The data has no column {name}. {columns_found(self.column_names)}")
        if _is_plain(self.dataset):
            return self.dataset.select_columns([name])[:][name]
        return [self.dataset[index].get(name) for index in range(len(self))]


def read_example(row: dict[str, Any], index: int, style: PromptStyle | None = None) -> Example:
    """One row, canonical or as stock TRL takes it. Its images are decoded when their pixels are first used."""
    return _read_example(row, index, style or PromptStyle(), IN_MEMORY)


def _read_example(values: dict[str, Any], index: int, style: PromptStyle, layout: Layout) -> Example:
    origin = values.get(ORIGIN) or f"Row {index}"
    with blamed_on(origin):
        row = layout.read(values)
        if not (row.problem or row.prompt or row.images or row.videos):
            raise DataError(f"there is no question. Give a `prompt` or a `problem`. {columns_found(values)}")
    with blamed_on(origin := origin + _file_names(row.images + row.videos)):
        check_limits(row)
        prompt = build_prompt(row, style)
        images, episode = open_images(row.images, origin), _episode(row, origin)
    problem, columns = unmarked(row.problem, bool(row.videos)), _reward_columns(values, row)
    videos = [Video(ref, style.video, origin) for ref in row.videos]
    return Example(index, origin, prompt, images, problem, row.solution, columns, videos=videos, episode=episode)


def _reward_columns(values: dict[str, Any], row: Row) -> dict[str, Any]:
    if is_canonical(values):
        problem = unmarked(row.problem, bool(row.videos))
        return {"problem": problem, "solution": row.solution, "worked_answer": row.worked_answer, **row.extras}
    own = {name: value for name, value in values.items() if name not in NOT_FOR_REWARDS}
    read = {name: row.extras[name] for name in LISTS if not is_blank(row.extras.get(name))}
    gold = {} if row.solution is None else {"solution": row.solution}
    # The columns of a row that was made for TRL reach the rewards untouched.
    return own | read | gold if read and values.get("prompt") is None else read | gold | own


def _episode(row: Row, origin: str) -> list[Message]:
    """The recorded turns, with each image in its part."""
    turns = deepcopy(row.tool_turns)
    for part, image in zip(parts_of(turns, "image"), open_images(row.tool_images, origin), strict=True):
        part["image"] = image
    return turns


def worked_answer(example: Example) -> str | None:
    """The target of supervised training: the row's worked answer, or failing that its gold as the data wrote it."""
    columns = example.columns
    if "worked_answer" in columns:
        return as_text(columns["worked_answer"]) or example.solution
    roles = find_roles(tuple(columns), ColumnFlags())
    turns = as_turns(next(iter(filled(columns, roles.conversation).values()), None))
    last = [read_turn(turns[-1])] if turns else []
    reply = as_text(last) if last and last[0]["role"] == "assistant" else None
    with suppress(LayoutError):
        return read_gold(columns, roles, reply)[1] or example.solution
    return example.solution


def _file_names(refs: list[object]) -> str:
    paths = [ref["path"] for ref in refs if isinstance(ref, dict) and ref["path"]]
    shown = ", ".join("/".join(path.split(os.sep)[-2:])[-80:] for path in paths[:2])
    return f" ({shown}{', ...' * (len(paths) > 2)})" if paths else ""


def _is_plain(dataset: Any) -> bool:
    """A transform may add columns and expects decoded images, so such a data set is only ever read by row."""
    return isinstance(dataset, Dataset) and dataset.format["type"] != "custom"


def _undecoded(dataset: Dataset) -> Dataset:
    """A view in which images stay bytes, so that our limits, conversions and messages apply to them."""
    view = dataset.with_format(None)
    for name in {"image", "images", "video", "videos"} & set(view.column_names):
        view.info.features[name] = _as_stored(view.features[name])
    return view


def _as_stored(feature: Any) -> Any:
    if isinstance(feature, Image | VideoFeature):
        return type(feature)(decode=False)
    return List(_as_stored(feature.feature), length=feature.length) if isinstance(feature, List) else feature
