"""Named validation sets, each with its own way of sampling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vlm_grpo.data import Examples
from vlm_grpo.errors import ConfigError, DataError

MAX_SAMPLES = 1024  # beyond this, the counts of subsets behind majority@k overflow a float


@dataclass(frozen=True, eq=False)
class ValidationSet:
    name: str
    examples: Examples
    n: int  # completions per row
    temperature: float  # 0 is greedy
    top_p: float

    def __post_init__(self) -> None:
        if fault := self._sampling_fault():
            raise ConfigError(f"Validation set {self.name!r}: {fault}.")
        if len(self.examples) == 0:
            raise DataError(f"Validation set {self.name!r} has no rows.")

    def _sampling_fault(self) -> str | None:
        if type(self.n) is not int or not 1 <= self.n <= MAX_SAMPLES:
            return f"n must be a whole number from 1 to {MAX_SAMPLES}, not {self.n!r}"
        if type(self.temperature) not in (int, float) or not 0 <= self.temperature < float("inf"):
            return f"temperature must be a number of 0 or more, not {self.temperature!r}"
        if type(self.top_p) not in (int, float) or not 0 < self.top_p <= 1:
            return f"top_p must be above 0 and at most 1, not {self.top_p!r}"
        if self.temperature == 0 and self.n > 1:
            return f"at temperature 0 a row's {self.n} completions would be equal. Set n to 1, or raise the temperature"
        return None


def validation_sets(
    datasets: Mapping[str, Examples],
    default_n: int,
    default_temperature: float,
    default_top_p: float,
    overrides: Mapping[str, dict[str, Any]] | None,
) -> list[ValidationSet]:
    """One set per data set. `overrides` is the `eval_sampling` flag: {"aime": {"n": 16, "temperature": 0.7}}."""
    defaults: dict[str, Any] = {"n": default_n, "temperature": default_temperature, "top_p": default_top_p}
    overrides = overrides or {}
    for name, override in overrides.items():
        if name not in datasets:
            raise ConfigError(
                f"eval_sampling names {name!r}, but the validation sets are: {', '.join(datasets) or 'none'}. "
                f"Name a set with --eval_dataset_name {name}=PATH."
            )
        if not isinstance(override, Mapping) or not override.keys() <= defaults.keys():
            raise ConfigError(
                f"eval_sampling gives {override!r} for {name!r}. It takes a mapping of n, temperature and top_p, such "
                'as {"n": 16, "temperature": 0.7}.'
            )
    return [ValidationSet(name, rows, **{**defaults, **overrides.get(name, {})}) for name, rows in datasets.items()]
