"""What `vlm-grpo eval` writes."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from PIL.Image import Image

from vlm_grpo.data.fingerprints import fingerprint
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation.evaluation import Evaluation
from vlm_grpo.evaluation.findings import describe
from vlm_grpo.evaluation.intervals import estimate
from vlm_grpo.evaluation.metrics import MarkedGroup
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.evaluation.stored import COMPLETIONS, SUMMARY, VERSION, Control, by_category, column_key, read_rows
from vlm_grpo.evaluation.tables import table
from vlm_grpo.records import Completion, Turn
from vlm_grpo.runlog.episodes import calls_with_images
from vlm_grpo.runlog.files import finite
from vlm_grpo.runlog.settings import package_versions, shareable


class Results:
    """Both files grow as the work goes on, so a failure loses only the batch in hand."""

    def __init__(self, folder: Path, flags: Mapping[str, Any], overwrite: bool) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = {
            "version": VERSION,
            "flags": shareable(flags),
            "packages": package_versions(),
            "sets": {},
        }
        self._started = False
        if not overwrite and any((folder / name).exists() for name in (SUMMARY, COMPLETIONS)):
            raise ConfigError(
                f"{folder} holds an earlier evaluation. Choose another --output_dir, or pass --overwrite_output_dir."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot make {folder} ({error}). Choose another --output_dir.") from error

    def add_groups(self, name: str, groups: list[MarkedGroup], control: Control | None) -> None:
        if not self._started:  # only now, so that a command that fails at its start replaces nothing
            self._write(COMPLETIONS, "", "w")
            (self.folder / SUMMARY).unlink(missing_ok=True)
            self._started = True
        lines = [line for group in groups for line in _lines(name, group, control)]
        self._write(COMPLETIONS, "".join(json.dumps(line) + "\n" for line in lines), "a")

    def add_set(self, vset: ValidationSet, result: Evaluation, flags: Mapping[str, Any], by: str | None) -> str:
        """Returns the set's figures as text. Of its `flags`, those that differ from the command's are kept."""
        own = {name: value for name, value in shareable(flags).items() if value != self.summary["flags"][name]}
        sampling = {"n": vset.n, "temperature": vset.temperature, "top_p": vset.top_p}
        metrics = {name: finite(value) for name, value in result.metrics.items()}
        self.summary["sets"][vset.name] = sampling | asdict(result) | {"metrics": metrics, "flags": own}
        lines = [describe(vset, result)]
        if by and (split := self._split(vset, by)):
            self.summary["sets"][vset.name]["by"] = {by: split}
            rows = [
                [label, own["rows"], f"{own['mean']:.3f}", f"{own['low']:.3f} to {own['high']:.3f}"]
                for label, own in split.items()
            ]
            lines += table([by, "rows", "accuracy", "95% interval"], rows)
        self._write(SUMMARY, json.dumps(self.summary, indent=2) + "\n", "w")
        return "\n  ".join(lines)

    def _split(self, vset: ValidationSet, by: str) -> dict[str, dict[str, float]]:
        rows = read_rows(self.folder, vset.name, len(vset.examples), by)
        scores = {index: row.outcome.accuracy for index, row in enumerate(rows) if row.outcome}
        labels = {index: rows[index].categories for index in scores}
        return {
            label: {"rows": len(members), **asdict(estimate([scores[index] for index in members]))}
            for label, members in (by_category(labels) if any(labels.values()) else {}).items()
        }

    def _write(self, name: str, text: str, mode: str) -> None:
        try:
            with open(self.folder / name, mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise ConfigError(
                f"Cannot write {self.folder / name} ({error}). Free space, or choose another --output_dir."
            ) from error


def _lines(name: str, group: MarkedGroup, control: Control | None) -> list[dict[str, Any]]:
    example = group.example
    digest = None if control else fingerprint(example).hex()
    columns = {column_key(name): _as_json(value) for name, value in example.columns.items() if value is not None}
    return [
        {
            "version": VERSION,
            "set": name,
            "row": example.index,
            "sample": sample,
            "control": control,
            "images_shuffled": control == "images_shuffled",
            "origin": example.origin,
            "fingerprint": digest,
            **columns,
            "problem": example.problem,
            "solution": example.solution,
            "completion": text,
            **_episode(group.completions[sample]),
            **group.marks[sample]._asdict(),
            "truncated": group.completions[sample].truncated,
            "rewards": {reward: values[sample] for reward, values in group.rewards.items()},
        }
        for sample, text in enumerate(group.texts)
    ]


def _episode(completion: Completion) -> dict[str, Any]:
    """Its `completion` is the messages that the rewards got, so that `vlm-grpo score` grades it alike."""
    if completion.ending is None:
        return {}
    turns = [_turn(turn) for turn in completion.turns]
    return _as_json({"completion": completion.messages, "turns": turns, "ending": completion.ending})


def _turn(turn: Turn) -> dict[str, Any]:
    calls = [
        vars(call) | {"images": [{"size": each.image.size, "crop": each.crop and asdict(each.crop)} for each in media]}
        for call, media in calls_with_images(turn)
    ]
    return {"role": "assistant" if turn.ids else "environment", "text": turn.text, "calls": calls}


def _as_json(value: Any) -> Any:
    """A column may hold dates, NaN or a picture's bytes."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return finite(value)
    return value if isinstance(value, str | int | None) else None if isinstance(value, bytes | Image) else str(value)
