"""Writes a run's log, and takes it up again after a resume."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vlm_grpo.atomic import written_whole
from vlm_grpo.records import ScoredGroup
from vlm_grpo.runlog.events import HEADER, LOG_NAME, Event, Kind, encode, finite, has_run, read_events
from vlm_grpo.runlog.samples import Redact, sample_group
from vlm_grpo.runlog.settings import package_versions, shareable
from vlm_grpo.runlog.store import SampleStore

logger = logging.getLogger(__name__)


class RunLog:
    """The log of a run that starts at `step`: 0 for a new one, else from `checkpoint`. One process writes it."""

    def __init__(
        self, folder: str | Path, step: int = 0, checkpoint: Path | None = None, redact: Redact = lambda text: text
    ) -> None:
        self.folder, self._redact = Path(folder).resolve(), redact
        self.folder.mkdir(parents=True, exist_ok=True)
        source = self._earlier_run(checkpoint) if step else None
        earlier = [] if source is None else read_events(source)
        kept = [event for event in earlier if event.step <= step and event.kind not in ("verdict", "end")]
        with written_whole(self.folder / LOG_NAME) as path:
            path.write_bytes(b"".join(encode(record) + b"\n" for record in (HEADER, *map(vars, kept))))
        self._samples = SampleStore(self.folder, source, step)
        # A resumed run may validate again at the step it starts from.
        logged = [event for event in kept if event.step == step and event.kind in ("metrics", "validation")]
        self._step, self._keys_at_step = step, {key for event in logged for key in event.data}
        self._asked: set[str] = set()  # the validation sets whose questions have been written
        self._torn = False
        self._told_of_failure = False

    def start(self, step: int, max_steps: int, config: Mapping[str, Any]) -> None:
        data = {"max_steps": max_steps, "config": shareable(config), "versions": package_versions()}
        self._append("start", step, data)

    def metrics(self, step: int, values: Mapping[str, Any]) -> None:
        if step != self._step:
            self._step, self._keys_at_step = step, set()
        numbers = _numbers(values)
        validation = {key: value for key, value in numbers.items() if key.startswith("eval_")}
        new = {key: value for key, value in (validation or numbers).items() if key not in self._keys_at_step}
        self._keys_at_step.update(new)
        if new:
            self._append("validation" if validation else "metrics", step, new)

    def groups(
        self, step: int, groups: list[ScoredGroup], validation_set: str | None = None, rows: int | None = None
    ) -> None:
        """Keep `groups`, which are a sample of `rows` rows."""
        if groups:
            with self._surviving_a_full_disk():
                self._samples.add(step, validation_set, [sample_group(it, self._redact) for it in groups], rows)

    def rows(self, step: int, name: str, outcomes: Sequence[object], asked: Sequence[object]) -> None:
        self._append("rows", step, {"set": name, "rows": outcomes} | ({} if name in self._asked else {"asked": asked}))
        if asked:
            self._asked.add(name)

    def verdict(self, step: int, **data: object) -> None:
        self._append("verdict", step, data)

    def warning(self, step: int, code: str, problem: str, advice: str) -> None:
        self._append("warning", step, {"code": code, "problem": problem, "advice": advice})

    def end(self, step: int, summary: Mapping[str, Any]) -> None:
        self._append("end", step, _numbers(summary))

    def _earlier_run(self, checkpoint: Path | None) -> Path | None:
        # The log beside the checkpoint comes first: it is that checkpoint's history, whatever this folder holds.
        beside = [] if checkpoint is None else [checkpoint.resolve().parent]
        return next((folder for folder in [*beside, self.folder] if has_run(folder)), None)

    def _append(self, kind: Kind, step: int, data: dict[str, Any]) -> None:
        line = (b"\n" if self._torn else b"") + encode(vars(Event(kind, step, round(time.time(), 3), data))) + b"\n"
        self._torn = True
        with self._surviving_a_full_disk():
            with (self.folder / LOG_NAME).open("ab") as file:
                file.write(line)
            self._torn = False

    @contextmanager
    def _surviving_a_full_disk(self) -> Iterator[None]:
        """A gap in the log costs less than the run, which an error on this one rank would end."""
        try:
            yield
        except OSError as error:
            if not self._told_of_failure:
                logger.warning(
                    f"Cannot write the run log in {self.folder} ({error}). Training goes on, with a gap in the log. "
                    "Make that folder writable, with free space, before the next checkpoint."
                )
            self._told_of_failure = True


def _numbers(values: Mapping[str, Any]) -> dict[str, float | None]:
    numbers = {}
    for key, value in values.items():
        with suppress(TypeError, ValueError, RuntimeError):  # a user's `trainer.log` may pass text or a whole tensor
            numbers[key] = finite(value)
    return numbers
