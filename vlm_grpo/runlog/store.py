"""`run_samples/`: a few whole groups from many steps, one file per step, thinned so that it stays small."""

import json
import re
import zlib
from pathlib import Path

from vlm_grpo.atomic import written_whole
from vlm_grpo.errors import check_version
from vlm_grpo.runlog.events import encode
from vlm_grpo.runlog.samples import Record

VERSION = 3
FOLDER_NAME = "run_samples"
FILE_NAME = re.compile(r"(?P<series>train|validation-[0-9a-f]{8})-(?P<step>\d+)\.json")
MAX_STEPS = 100  # of each series: training, or one validation set
TRAINING_BYTES = 8_000_000
VALIDATION_BYTES = 4_000_000  # for all sets together
# The fields that versions 2 and 3 added
GROUP_DEFAULTS: Record = {"clips": [], "clip_count": 0, "task": ""}
COMPLETION_DEFAULTS: Record = {"turns": [], "ending": None, "tool_tokens": 0, "disputed": []}


def spread(sizes: dict[int, int], max_bytes: float) -> list[int]:
    """The steps that fit the limits. The first and last always stay; the one that leaves the smallest gap goes."""
    steps, total = sorted(sizes), sum(sizes.values())
    while len(steps) > 2 and (len(steps) > MAX_STEPS or total > max_bytes):
        crowded = min(range(1, len(steps) - 1), key=lambda index: steps[index + 1] - steps[index - 1])
        total -= sizes[steps.pop(crowded)]
    return steps


def read_snapshots(run_folder: str | Path) -> list[Record]:
    """Each file's content, in the order of the steps, and with the fields that its version lacks."""
    snapshots = []
    for _, _, path in _stored(Path(run_folder)):
        try:
            record = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):  # thinned by the running job just now, or emptied by a power cut
            continue
        check_version(record.get("version"), VERSION, path)
        for group in record["groups"]:
            group["completions"] = [COMPLETION_DEFAULTS | completion for completion in group["completions"]]
        snapshots.append(record | {"groups": [GROUP_DEFAULTS | group for group in record["groups"]]})
    return sorted(snapshots, key=lambda snapshot: (snapshot["step"], snapshot["validation_set"] or ""))


class SampleStore:
    """Writes a run's snapshots. It begins with those of the run in `source` up to `step`, and no others."""

    def __init__(self, run_folder: Path, source: Path | None, step: int) -> None:
        self.folder = run_folder / FOLDER_NAME
        self.sizes: dict[str, dict[int, int]] = {}  # series -> step -> bytes
        for series, earlier, path in _stored(source) if source else ():
            if earlier <= step:
                self._write(series, earlier, path.read_bytes())
        for series, stale, path in _stored(run_folder):
            if stale not in self.sizes.get(series, {}):
                path.unlink()

    def add(self, step: int, name: str | None, groups: list[Record], rows: int | None) -> None:
        """`name` is a validation set's. It can be any text at all, so the file's name holds its checksum."""
        series = "train" if name is None else f"validation-{zlib.crc32(encode(name)):08x}"
        snapshot = {"version": VERSION, "step": step, "validation_set": name, "rows": rows, "groups": groups}
        self._write(series, step, encode(snapshot))
        for each in self.sizes:
            self._thin(each)

    def _write(self, series: str, step: int, content: bytes) -> None:
        self.folder.mkdir(exist_ok=True)
        with written_whole(self._path(series, step)) as path:
            path.write_bytes(content)
        self.sizes.setdefault(series, {})[step] = len(content)

    def _thin(self, series: str) -> None:
        sizes = self.sizes[series]
        budget = TRAINING_BYTES if series == "train" else VALIDATION_BYTES / len(self.sizes.keys() - {"train"})
        for step in sizes.keys() - set(spread(sizes, budget)):
            self._path(series, step).unlink(missing_ok=True)
            del sizes[step]

    def _path(self, series: str, step: int) -> Path:
        return self.folder / f"{series}-{step:07d}.json"


def _stored(run_folder: Path) -> list[tuple[str, int, Path]]:
    matches = [(FILE_NAME.fullmatch(path.name), path) for path in (run_folder / FOLDER_NAME).glob("*.json")]
    return [(match["series"], int(match["step"]), path) for match, path in matches if match]
