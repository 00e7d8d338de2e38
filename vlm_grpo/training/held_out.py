"""Keeping a run's validation rows out of its training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from vlm_grpo.checkpoints.digests import row_digests
from vlm_grpo.config.defaults import Saved, held_out_size
from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.data import Examples
from vlm_grpo.data.splits import held_out_rows, leaked_rows
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError
from vlm_grpo.terminal import tell


@dataclass(frozen=True)
class HeldOut:
    training: Examples
    validation: Examples
    record: dict[str, Any]  # for the checkpoint


def held_out(rows: Any, args: VLMGRPOConfig, saved: Saved, task: str, by_default: bool, ranks: Ranks) -> HeldOut | None:
    """A resume holds out the same rows, even if some were corrected or dropped."""
    is_given = bool(args.validation_size)
    if not isinstance(rows.dataset, Dataset | list):
        if is_given:
            raise ConfigError("validation_size needs a Dataset, not rows made on demand. Give an eval_dataset.")
        return None
    record = saved.get("held_out_rows", {}).get(task)
    if record and args.validation_size in (None, saved["validation_size"]):
        chosen, known = record["indices"], set(record["digests"])
        if len(rows) != record["rows"]:
            chosen = [at for at, own in enumerate(row_digests(rows.dataset, ranks) or ()) if own.hex() in known]
    elif size := (is_given or (by_default and not saved)) and held_out_size(args, len(rows)):
        try:
            chosen = held_out_rows(rows.dataset, size, args.order_seed)
        except ConfigError:
            if is_given:
                raise
            return None  # all rows share their pictures, and the summary shows that none is held out
    else:
        return None
    validation = _selected(rows, chosen)
    digests = [own.hex() for own in row_digests(validation.dataset, ranks) or ()]
    return HeldOut(_without(rows, chosen), validation, {"rows": len(rows), "indices": chosen, "digests": digests})


def without_leaks(rows: Any, validation_sets: Mapping[str, Any], ranks: Ranks) -> Any:
    sets = {name: own for name, own in validation_sets.items() if isinstance(own, Dataset | list)}
    with ranks.together():
        leaked = leaked_rows(rows.dataset, sets) if sets and isinstance(rows.dataset, Dataset | list) else []
    if leaked and ranks.is_main:
        tell(f"Dropped {len(leaked):,} training row(s) that are also in a validation set.")
    return _without(rows, leaked) if leaked else rows


def _without(rows: Examples, indices: Sequence[int]) -> Examples:
    return _selected(rows, sorted(set(range(len(rows))) - set(indices)))


def _selected(rows: Examples, indices: Sequence[int]) -> Examples:
    dataset = rows.dataset
    chosen = dataset.select(indices) if isinstance(dataset, Dataset) else [dataset[index] for index in indices]
    return Examples(chosen, rows.style)
