"""The frontier curriculum: walk each cluster from its easiest rows on, and favour the clusters that go well."""

import base64
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from statistics import fmean
from typing import Any, Literal

import numpy as np

from vlm_grpo.errors import CheckpointError, ConfigError, DataError
from vlm_grpo.sampling.sampler import STATE_VERSION, Outcome, PromptSampler, check_state

Level = Literal["hard", "medium", "easy"]

FIRST_SCORE = 2.0
TARGETS: dict[Level, float] = {"hard": 1.0, "medium": 3.0, "easy": 5.0}  # a score is a running mean of these
TARGET_WEIGHT = 0.3
REMEDY = "`python data_tools/cluster.py` adds cluster_id and rank_in_cluster to any data set."


@dataclass(frozen=True)
class CurriculumSettings:
    rows_per_cluster: int = 8  # drawn from each chosen cluster
    window: int = 32  # rows on offer at a frontier
    advance: int = 16  # rows that a frontier moves by
    hard_below: float = 0.3125
    easy_above: float = 0.6875
    retry_unsolved: bool = False  # rows with no right completion come back whenever the clusters start again

    def __post_init__(self) -> None:
        for name in ("rows_per_cluster", "window", "advance"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ConfigError(f"The curriculum's {name} must be a whole number of 1 or more, not {value!r}.")
        if max(self.rows_per_cluster, self.advance) > self.window:
            raise ConfigError(
                f"The curriculum's window ({self.window}) must be at least its rows_per_cluster "
                f"({self.rows_per_cluster}) and its advance ({self.advance})."
            )
        numbers = all(type(value) in (int, float) for value in (self.hard_below, self.easy_above))
        if not (numbers and 0 <= self.hard_below <= self.easy_above <= 1):
            raise ConfigError(
                "The curriculum needs 0 <= hard_below <= easy_above <= 1, "
                f"not {self.hard_below!r} and {self.easy_above!r}."
            )
        if not isinstance(self.retry_unsolved, bool):
            raise ConfigError(f"The curriculum's retry_unsolved must be true or false, not {self.retry_unsolved!r}.")

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "CurriculumSettings":
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in values if name not in names]:
            raise ConfigError(f"The curriculum has no setting {unknown[0]!r}. It has {', '.join(names)}.")
        return cls(**values)

    def level(self, accuracy: float) -> Level:
        accuracy = round(accuracy, 9)  # so that rounding in a mean cannot carry it over a threshold
        return "hard" if accuracy < self.hard_below else "easy" if accuracy > self.easy_above else "medium"


@dataclass(eq=False)
class Cluster:
    rows: np.ndarray  # row indices, by rank
    score: float = FIRST_SCORE
    frontier: int = 0
    was_medium: bool = False  # its last result was medium, and left the frontier where it was

    @property
    def done(self) -> bool:
        return self.frontier == len(self.rows)

    def update(self, level: Level, advance: int) -> None:
        self.score = (1 - TARGET_WEIGHT) * self.score + TARGET_WEIGHT * TARGETS[level]
        if level == "medium" and not self.was_medium:
            self.was_medium = True
        else:
            self.move(advance)

    def move(self, advance: int) -> None:
        self.was_medium = False
        self.frontier = min(self.frontier + advance, len(self.rows))
        if self.done:
            self.score = 0.0


class FrontierCurriculum(PromptSampler):
    """Between calls at least one cluster is not done, and each such cluster has a usable row at its frontier."""

    def __init__(self, clusters: Sequence[Sequence[int]], seed: int, settings: CurriculumSettings) -> None:
        """`clusters` holds each row index once, by cluster and then by rank."""
        self.clusters = [Cluster(np.array(rows, dtype=np.int64)) for rows in clusters]
        self.seed, self.settings = seed, settings
        self.places = {row: (number, rank) for number, rows in enumerate(clusters) for rank, row in enumerate(rows)}
        self.retired = np.zeros(len(self.places), dtype=bool)  # rows that had no right completion
        self.draws = 0
        self.restarts = 0

    @classmethod
    def from_columns(
        cls, column: Callable[[str], list[Any]], seed: int, settings: CurriculumSettings
    ) -> "FrontierCurriculum":
        """Ranks only order the rows, and sizes are counted, so a data set still works after rows are dropped."""
        ids = _read(column, "cluster_id", (Real, str), "a number or a name")
        ranks = _read(column, "rank_in_cluster", (Real,), "a number")
        clusters: dict[Any, list[int]] = {cluster_id: [] for cluster_id in ids}
        for row in sorted(range(len(ids)), key=ranks.__getitem__):
            clusters[ids[row]].append(row)
        return cls(list(clusters.values()), seed, settings)

    def draw(self, count: int) -> list[int]:
        rng = np.random.default_rng([self.seed, self.draws])
        self.draws += 1
        drawn = self._from_frontiers(count, rng)
        return drawn + self._fill(count - len(drawn), drawn, rng)

    def observe(self, outcomes: list[Outcome]) -> dict[str, float]:
        accuracies: dict[int, list[float | None]] = defaultdict(list)
        for outcome in outcomes:
            self.retired[outcome.index] |= not self.keeps(outcome)
            number, rank = self.places[outcome.index]
            cluster = self.clusters[number]
            # A row beyond the window has filled a draw, or was drawn before a restart.
            if not cluster.done and rank < cluster.frontier + self.settings.window:
                accuracies[number].append(outcome.accuracy)
        levels: Counter[str] = Counter()
        for number, values in accuracies.items():
            if graded := [value for value in values if value is not None]:
                levels[level := self.settings.level(fmean(graded))] += 1
                self.clusters[number].update(level, self.settings.advance)
            else:  # a cluster that nothing can grade would otherwise hold up the restart for ever
                self.clusters[number].move(self.settings.advance)
        self._move_on()
        return self._metrics(levels, outcomes)

    def keeps(self, outcome: Outcome) -> bool:
        return outcome.accuracy != 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "sampler": "curriculum",
            "rows": len(self.retired),
            "layout": self._layout(),
            "draws": self.draws,
            "restarts": self.restarts,
            "clusters": [[cluster.score, cluster.frontier, cluster.was_medium] for cluster in self.clusters],
            "retired": _encoded(np.packbits(self.retired)),
            "sizes": [len(cluster.rows) for cluster in self.clusters],
            "members": _encoded(np.concatenate([cluster.rows for cluster in self.clusters]).astype(np.int32)),
        }

    def load_state_dict(self, state: dict[str, Any], kept: Sequence[int] | None = None) -> None:
        check_state(state, "curriculum", len(self.retired) if kept is None else state["rows"])
        retired = np.unpackbits(_decoded(state["retired"], np.uint8), count=state["rows"]).astype(bool)
        saved = state["clusters"] if kept is None else self._remaining(state, kept)
        if saved is None or (kept is None and state["layout"] != self._layout()):
            raise CheckpointError(
                "The data set's clusters or ranks differ from the checkpoint's. Resume with the same data, or pass "
                "--ignore_data_skip to start the curriculum again."
            )
        self.draws, self.restarts = state["draws"], state["restarts"]
        for cluster, (score, frontier, was_medium) in zip(self.clusters, saved, strict=True):
            cluster.score, cluster.frontier, cluster.was_medium = score, frontier, was_medium
        self.retired = retired if kept is None else retired[list(kept)]
        self._move_on()  # a frontier may have lost its last usable row

    def _remaining(self, state: dict[str, Any], kept: Sequence[int]) -> list[tuple[float, int, bool]] | None:
        """Each cluster's saved state, with its frontier at the same row as before. None if the clusters differ."""
        numbers = np.full(state["rows"], -1)
        numbers[list(kept)] = range(len(kept))
        members = np.split(numbers[_decoded(state["members"], np.int32)], np.cumsum(state["sizes"])[:-1])
        saved = {
            rows[rows >= 0].tobytes(): (score, int((rows[:frontier] >= 0).sum()), was_medium)
            for rows, (score, frontier, was_medium) in zip(members, state["clusters"], strict=True)
        }
        keys = [cluster.rows.tobytes() for cluster in self.clusters]
        return [saved[key] for key in keys] if saved.keys() >= set(keys) else None

    def _from_frontiers(self, count: int, rng: np.random.Generator) -> list[int]:
        """Clusters in proportion to score, without replacement. If they run out, each gets a further turn."""
        live = [cluster for cluster in self.clusters if not cluster.done]
        scores = np.array([cluster.score for cluster in live])
        chosen = rng.choice(len(live), len(live), replace=False, p=scores / scores.sum())
        offers = [rng.permutation(self._usable(live[number])).tolist() for number in chosen]
        share = self.settings.rows_per_cluster
        turns = range(0, self.settings.window, share)
        return [row for start in turns for offer in offers for row in offer[start : start + share]][:count]

    def _fill(self, count: int, drawn: list[int], rng: np.random.Generator) -> list[int]:
        """When the frontiers hold too few rows: other usable rows, and repeats only after all of those."""
        if count == 0:
            return []
        others = rng.permutation(np.setdiff1d(np.flatnonzero(~self.retired), drawn)).tolist()
        return np.resize(others + drawn, count).tolist()

    def _usable(self, cluster: Cluster) -> np.ndarray:
        window = cluster.rows[cluster.frontier : cluster.frontier + self.settings.window]
        return window[~self.retired[window]]

    def _move_on(self) -> None:
        """Pass over retired rows, and start again once all clusters are done."""
        for cluster in self.clusters:
            while not cluster.done and len(self._usable(cluster)) == 0:
                cluster.move(self.settings.advance)
        if all(cluster.done for cluster in self.clusters):
            self.restarts += 1
            if self.settings.retry_unsolved or self.retired.all():
                self.retired[:] = False
            self.clusters = [Cluster(cluster.rows) for cluster in self.clusters]
            self._move_on()

    def _layout(self) -> int:
        return zlib.crc32(repr([cluster.rows.tolist() for cluster in self.clusters]).encode())

    def _metrics(self, levels: Counter[str], outcomes: list[Outcome]) -> dict[str, float]:
        scores = [cluster.score for cluster in self.clusters if not cluster.done]
        metrics = {
            "active_clusters": len(scores),
            "score_mean": fmean(scores),
            "score_min": min(scores),
            "score_max": max(scores),
            "progress": sum(cluster.frontier for cluster in self.clusters) / len(self.retired),
            **{f"{level}_clusters": levels[level] for level in TARGETS},
            "unsolved_prompts": sum(not self.keeps(outcome) for outcome in outcomes),
            "retired_rows": self.retired.sum(),
            "restarts": self.restarts,
        }
        return {f"curriculum/{name}": float(value) for name, value in metrics.items()}


def _encoded(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _decoded(text: str, dtype: type) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype=dtype)


def _read(column: Callable[[str], list[Any]], name: str, kinds: tuple[type, ...], wanted: str) -> list[Any]:
    try:
        values = list(column(name))
    except (KeyError, ValueError) as error:
        raise DataError(f"The curriculum needs a {name!r} column, and the training set has none. {REMEDY}") from error
    if not values:
        raise DataError("The training set has no rows.")
    if kinds == (Real,):  # a CSV file's cells arrive as text
        values = [int(value) if isinstance(value, str) and value.strip().isdecimal() else value for value in values]
    for row, value in enumerate(values):
        if not isinstance(value, kinds) or value != value:
            raise DataError(f"Row {row}: the curriculum needs {wanted} as {name!r}, not {value!r}. {REMEDY}")
    return values
