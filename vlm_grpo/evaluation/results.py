"""What `vlm-grpo eval` writes."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from PIL.Image import Image

from vlm_grpo.data.fingerprints import fingerprint
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation.evaluation import Evaluation, describe
from vlm_grpo.evaluation.intervals import estimate
from vlm_grpo.evaluation.metrics import MarkedGroup
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.evaluation.stored import COMPLETIONS, SUMMARY, VERSION, ControlName, by_category, column_key, read_rows
from vlm_grpo.records import Completion, Turn
from vlm_grpo.runlog.events import finite
from vlm_grpo.runlog.samples import calls_with_images
from vlm_grpo.runlog.settings import package_versions, shareable
from vlm_grpo.terminal import table


class Results:
    """Both files grow as the work goes on, so a failure loses only the batch in hand."""

    def __init__(self, folder: Path, flags: Mapping[str, object], overwrite: bool) -> None:
        self.folder = folder
        self.summary = {"version": VERSION, "flags": shareable(flags), "packages": package_versions(), "sets": {}}
        self._started = False
        if not overwrite and any((folder / name).exists() for name in (SUMMARY, COMPLETIONS)):
            raise ConfigError(
                f"{folder} holds an earlier evaluation. Choose another --output_dir, or pass --overwrite_output_dir."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot make {folder} ({error}). Choose another --output_dir.") from error

    def add_groups(self, name: str, groups: list[MarkedGroup], control: ControlName | None) -> None:
        if not self._started:  # only now, so that a command that fails at its start replaces nothing
            self._write(COMPLETIONS, "", "w")
            (self.folder / SUMMARY).unlink(missing_ok=True)
            self._started = True
        lines = [line for group in groups for line in _lines(name, group, control)]
        self._write(COMPLETIONS, "".join(json.dumps(line) + "\n" for line in lines), "a")

    def add_set(self, vset: ValidationSet, result: Evaluation, flags: Mapping[str, object], by: str | None) -> str:
        """Returns the set's figures as text. Of its `flags`, those that differ from the command's are kept."""
        own = {name: value for name, value in shareable(flags).items() if value != self.summary["flags"][name]}
        sampling = {"n": vset.n, "temperature": vset.temperature, "top_p": vset.top_p}
        metrics = {name: finite(value) for name, value in result.metrics.items()}
        self.summary["sets"][vset.name] = sampling | asdict(result) | {"metrics": metrics, "flags": own}
        lines = [describe(vset, result)]
        rows = read_rows(self.folder, vset.name, len(vset.examples), by) if by else []
        if split := by_category([(row.categories, row.outcome.accuracy) for row in rows if row.outcome]):
            scores = {label: {"rows": len(own), **asdict(estimate(own))} for label, own in split.items()}
            self.summary["sets"][vset.name]["by"] = {by: scores}
            cells = [
                [label, own["rows"], f"{own['mean']:.3f}", f"{own['low']:.3f} to {own['high']:.3f}"]
                for label, own in scores.items()
            ]
            lines += table([by, "rows", "accuracy", "95% interval"], cells)
        self._write(SUMMARY, json.dumps(self.summary, indent=2) + "\n", "w")
        return "\n  ".join(lines)

    def _write(self, name: str, text: str, mode: str) -> None:
        try:
            with open(self.folder / name, mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise ConfigError(
                f"Cannot write {self.folder / name} ({error}). Free space, or choose another --output_dir."
            ) from error


def _lines(name: str, group: MarkedGroup, control: ControlName | None) -> list[dict[str, object]]:
    example = group.example
    digest = None if control else fingerprint(example).hex()
    columns = _as_json({column_key(name): value for name, value in example.columns.items() if value is not None})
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


def _episode(completion: Completion) -> dict[str, object]:
    """Its `completion` is the messages that the rewards got, so that `vlm-grpo score` grades it alike."""
    if completion.ending is None:
        return {}
    turns = [_turn(turn) for turn in completion.turns]
    return _as_json({"completion": completion.messages, "turns": turns, "ending": completion.ending})


def _turn(turn: Turn) -> dict[str, object]:
    calls = [
        vars(call) | {"images": [{"size": each.image.size, "crop": each.crop and asdict(each.crop)} for each in media]}
        for call, media in calls_with_images(turn)
    ]
    return {"role": "assistant" if turn.ids else "environment", "text": turn.text, "calls": calls}


def _as_json(values: dict[str, object]) -> dict[str, object]:
    """A column may hold dates, which become text, or NaN or a picture's bytes, which become null."""
    text = json.dumps(values, default=lambda value: None if isinstance(value, bytes | Image) else str(value))
    return json.loads(text, parse_constant=lambda _: None)
