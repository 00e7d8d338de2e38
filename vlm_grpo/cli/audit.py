"""Everything that `vlm-grpo check` looks at in one data set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from datasets import Dataset

from vlm_grpo.data.examples import Examples
from vlm_grpo.data.fingerprints import fingerprint
from vlm_grpo.data.images import check_images
from vlm_grpo.data.layouts.chat import unmarked
from vlm_grpo.data.layouts.golds import as_text
from vlm_grpo.data.layouts.names import CONTEXT_NAMES, plain_name
from vlm_grpo.data.layouts.options import unlabelled
from vlm_grpo.data.prompts import PromptStyle, prompt_text
from vlm_grpo.data.screening import decodable, decode_rows, stored_faults
from vlm_grpo.data.store.cache import FAULT, cached_notes
from vlm_grpo.errors import DataError
from vlm_grpo.records import Example, Prompt
from vlm_grpo.rewards import Scorer
from vlm_grpo.rewards.golds import Review


@dataclass
class Audit:
    """The findings on one data set. `read` fills them in."""

    name: str
    style: PromptStyle
    scorer: Scorer | None
    encode: Callable[[Example], Prompt] | None = None  # raises DataError for a row that the model cannot take
    fingerprints: bool = False
    needs_golds: bool = True  # whether a row with no gold is a fault

    rows: int = 0
    roles: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by file, the columns in each role
    unusable: list[str] = field(default_factory=list)  # rows that stop training, or that --skip_bad_rows drops
    warnings: list[str] = field(default_factory=list)  # from reading the files
    review: Review = field(default_factory=Review)
    golds: Counter[str] = field(default_factory=Counter)
    image_counts: Counter[int] = field(default_factory=Counter)
    video_counts: Counter[int] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)  # of rows, by their title in the report
    measures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # likewise
    left_out: Counter[str] = field(default_factory=Counter)  # by column, the rows whose prompt lacks its text
    first_prompt: tuple[str, str] | None = None  # a row's origin, and its prompt
    origins: dict[bytes, list[str]] = field(default_factory=dict)  # by fingerprint

    def read(self, rows: Dataset) -> Iterator[Example]:
        """Look at every row, and yield the usable ones."""
        notes, faults = cached_notes(rows), stored_faults(rows)
        self.rows, self.roles, self.warnings = len(rows), notes["columns"], notes["warnings"]
        decoded = []
        examples = Examples(rows.remove_columns(FAULT), self.style)
        for index, seen in decode_rows(examples, range(len(rows)), f"Checking {self.name}", self._decode):
            if index in faults:
                self.unusable.append(faults[index] + _image_faults(rows[index]["images"]))
            elif isinstance(seen, DataError):
                self.unusable.append(str(seen))
            else:
                example, key = seen
                decoded.append(index)
                if key:
                    self.origins.setdefault(key, []).append(example.origin)
                self._count(example)
                if self._fits_the_model(example):
                    yield example
        if self.scorer and decoded:
            usable = Examples(examples.dataset.select(decoded, keep_in_memory=True), self.style)
            self.review = self.scorer.golds.review(usable, self.needs_golds)
            self.unusable += self.review.bad.values()

    def _decode(self, example: Example) -> tuple[Example, bytes | None]:
        if not self.fingerprints:
            return decodable(example), None
        decodable(replace(example, images=[]))  # a fingerprint decodes the images
        return example, fingerprint(example)

    def _count(self, example: Example) -> None:
        self.image_counts[len(example.images)] += 1
        self.video_counts[len(example.videos)] += 1
        self.measures["Seconds per video"] += [round(video.duration, 1) for video in example.videos]
        self.measures["Sampled frames per video"] += [len(video.times()) for video in example.videos]
        if example.solution is not None:
            self.golds[example.solution] += 1
        choices, text = example.columns.get("choices") or [], _squeezed(prompt_text(example))
        self.kinds["Recorded tool calls"] += bool(example.episode)
        self.kinds["Multiple choice"] += bool(choices)
        self.kinds["Several accepted answers"] += len(set(example.columns.get("answers") or ())) > 1
        context = {name: [as_text(cell)] for name, cell in example.columns.items() if plain_name(name) in CONTEXT_NAMES}
        for name, parts in (context | {"choices": unlabelled(choices)}).items():
            if any(_squeezed(part or "") not in text for part in parts):
                self.left_out[name] += 1

    def _fits_the_model(self, example: Example) -> bool:
        try:
            prompt = self.encode(example) if self.encode else None
        except DataError as error:
            self.unusable.append(str(error))
            return False
        if prompt:
            self.measures["Prompt tokens of usable rows"].append(len(prompt.ids))
        if not self.first_prompt or (self.kinds["Multiple choice"] == 1 and example.columns.get("choices")):
            self.first_prompt = example.origin, prompt.text if prompt else prompt_text(example, with_roles=True)
        return True


def _squeezed(text: str) -> str:
    return "".join(unmarked(text, True).casefold().split())


def _image_faults(refs: list[Any]) -> str:
    try:
        check_images(refs)
    except DataError as error:
        return f" Also, {error}"
    return ""


def leaks(train: Audit, held_out: Audit) -> list[str]:
    return [
        f"{origin}: the same question and images as {held_out.origins[key][0]}."
        for key, origins in train.origins.items()
        if key in held_out.origins
        for origin in origins
    ]
