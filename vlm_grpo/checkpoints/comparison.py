"""Compares a run with the checkpoint that it resumes. Each difference works and is listed, or is refused by name."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from vlm_grpo.checkpoints.digests import code_setting
from vlm_grpo.checkpoints.folders import Settings, anew, newest_whole, read_manifest
from vlm_grpo.checkpoints.identity import Identity
from vlm_grpo.config.inherited import rule_of
from vlm_grpo.errors import CheckpointError
from vlm_grpo.flags import FIXED, HARMLESS, IGNORED, REBATCHES, REORDERS, RESCORES, SCREENS, OnResume
from vlm_grpo.sampling.uniform import all_dropped

MOST_EDITED = 0.1  # of the rows, and at least one. With more, it is another data set and not a corrected one.
LONGEST_VALUE = 100  # characters
STATEFUL_SCHEDULES = {"reduce_lr_on_plateau", "greedy"}
EXPLAINED = {
    "update_size": "per_device_train_batch_size × gradient_accumulation_steps",
    "validation_rows": "the validation rows' digest",
}


class OtherRows(Exception):
    """The saved position in the data means nothing for these rows. The message says how they differ."""


@dataclass(frozen=True)
class RowChanges:
    kept: list[int] | None = None  # if rows were dropped, the number that each remaining row had
    edited: frozenset[int] = frozenset()  # by the numbers that they had

    def number(self, old: int) -> int | None:
        """What a row's number has become. None if it was dropped."""
        if self.kept is None:
            return old
        new = bisect_left(self.kept, old)
        return new if self.kept[new : new + 1] == [old] else None

    def is_unchanged(self, old: int) -> bool:
        return old not in self.edited and self.number(old) is not None


def match_rows(old: Sequence[bytes], new: Sequence[bytes]) -> RowChanges:
    """From each row's digest. Rows may have been dropped, and a few corrected; anything else raises `OtherRows`."""
    if len(new) > len(old):
        raise OtherRows(f"there are {len(new):,} rows, and there were {len(old):,}")
    known, most = set(old), max(1, int(MOST_EDITED * len(new)))
    if (unknown := sum(digest not in known for digest in new)) > most or unknown == len(new):
        raise OtherRows(f"{unknown:,} of the {len(new):,} rows are not among the checkpoint's")
    kept = list(range(len(old))) if len(new) == len(old) else _subsequence(old, new)
    edited = {number: digest for number, digest in zip(kept, new, strict=False) if old[number] != digest}
    moved = {old[number] for number in edited} & set(edited.values())
    if len(kept) < len(new) or len(edited) > most or moved:
        raise OtherRows("the rows are in another order")
    return RowChanges(kept if len(new) < len(old) else None, frozenset(edited))


def _subsequence(old: Sequence[bytes], new: Sequence[bytes]) -> list[int]:
    """Where in `old` each new row is, as far as they can be found in order. An unknown row stands for a lost one."""
    known, remaining, numbers, kept = set(old), set(new), iter(range(len(old))), []
    for digest in new:
        matches = (n for n in numbers if (old[n] == digest if digest in known else old[n] not in remaining))
        if (number := next(matches, None)) is None:
            break
        kept.append(number)
    return kept


@dataclass
class Resume:
    """A checkpoint that this run can go on from, and how."""

    checkpoint: Path
    saved_rate: float  # the learning rate that the saved schedule is scaled to
    rows: RowChanges = RowChanges()
    stale: list[str] = field(default_factory=list)  # changed flags, after which unused rollouts must not be trained on
    new_validation: bool = False
    validation_due: bool = False  # the run stopped before this step's validation had finished
    account: list[str] = field(default_factory=list)  # lines for the user


def compare(checkpoint: Path, run: Identity, *, new_order: bool, reference_is_saved: bool) -> Resume:
    """Also gives `run` what it inherits. With `new_order`, the saved position in the data is not used."""
    saved = Identity.of(checkpoint)
    old, new = saved.settings, run.settings
    if (old["num_generations"] is None) != (new["num_generations"] is None):
        command = "sft" if old["num_generations"] is None else "train"
        raise CheckpointError(f"{checkpoint} was saved by `{command}`. Resume it with that, or {anew(checkpoint)}.")
    # A flag that only one of the two has is not a change.
    names = [name for name in new if name in old and old[name] != new[name] and not _with_rule([name], IGNORED)]
    resume = Resume(checkpoint, old["learning_rate"], new_validation=_changes_validation(names, new))
    resume.validation_due = read_manifest(checkpoint).get("validation_due", False) and new["eval_strategy"] != "no"
    resume.stale = [name for name in names if not _with_rule([name], HARMLESS)]
    resume.account = [f"Passed over: {fault}" for fault in newest_whole(checkpoint.parent)[1]]

    def listed(chosen: list[str]) -> list[str]:
        return [f"{EXPLAINED.get(name, name)} was {_shown(old[name])}, and is {_shown(new[name])}" for name in chosen]

    faults = listed(_fixed(names, old, new)) or _other_weights(saved, run, reference_is_saved)
    other_adapter = old["lora"] and _among(names, "lora", "lora_*")  # a run from its folder would keep its shape
    merged = f"merge the adapter with `vlm-grpo export {checkpoint} --output DIR`, and {anew('DIR')}"
    _refuse(checkpoint, faults, merged if other_adapter else anew(checkpoint))
    batch, faults = _with_rule(names, REBATCHES), []
    if not new_order:
        faults = listed(_with_rule(names, REORDERS) + batch)
        try:
            resume.rows = _match(saved, run, resume.account)
        except OtherRows as difference:
            faults.append(f"the training data differs: {difference}")
            faults += listed(_with_rule(names, SCREENS)) if old.get("skip_bad_rows") else []
    elif new["max_steps"] <= 0:  # the end is counted in epochs, of which the steps so far would be another share
        faults = listed(batch)
    to_add = "--ignore_data_skip and --max_steps" if batch else "--ignore_data_skip"
    _refuse(checkpoint, faults, f"pass {to_add} to keep the weights and the optimiser and start the data order again")

    resume.account += [f"Changed: {change}." for change in listed(names)] or ["No flag has changed."]
    if new_order:
        resume.account.append("The data order starts again, and unused rollouts are dropped (ignore_data_skip).")
    if saved.weights and saved.weights["start"] != run.weights["start"]:
        resume.account.append("Changed: the model that was loaded. The checkpoint's weights replace its own.")
    for name, value in run.inherited.items():
        resume.account.append(f"Kept: {name} stays {_shown(value)}, since the run is older than that flag.")
    if resume.validation_due:
        resume.account.append("This step's validation had not finished, so it comes first.")
    if unchecked := _unchecked(saved, run):
        resume.account.append(f"Could not be checked: {', '.join(unchecked)}.")
    run.weights = run.weights | {name: value for name, value in saved.weights.items() if value}
    return resume


def _with_rule(names: list[str], rule: OnResume) -> list[str]:
    return [name for name in names if rule_of(name).on_resume & rule]


def _among(names: list[str], *patterns: str) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _fixed(names: list[str], old: Settings, new: Settings) -> list[str]:
    """Those of the changed flags that no resume can take."""
    patterns = [] if old["zero_stage"] is None else ["bf16", "fp16"]
    if old.get("use_adaptive_entropy"):
        patterns.append("entropy_coef")
    if {old.get("lr_scheduler_type"), new.get("lr_scheduler_type")} & STATEFUL_SCHEDULES:
        patterns.append("lr_scheduler_*")
    return _with_rule(names, FIXED) + _among(names, *patterns)


def _changes_validation(names: list[str], new: Settings) -> bool:
    """Whether these changed flags give the same weights another score."""
    patterns = [name for name in ("temperature", "top_p") if new.get(f"eval_{name}") is None]
    if "reward" in (new.get("metric_for_best_model") or ""):
        patterns += ["reward_funcs", "reward_weights", code_setting("*")]
    is_grader = code_setting(str(new.get("accuracy_reward"))) in names
    return bool(_with_rule(names, RESCORES) or _among(names, *patterns) or is_grader)


def _match(saved: Identity, run: Identity, account: list[str]) -> RowChanges:
    run.dropped = saved.dropped
    rows, count = saved.rows, saved.settings.get("row_count")
    if run.unscreened and saved.settings.get("skip_bad_rows") is False and not saved.settings.get("curriculum"):
        rows = run.unscreened if count in (None, len(run.unscreened)) else None  # that run had all of the files' rows
    if rows is None or run.rows is None:
        if count not in (None, run.settings["row_count"]):
            raise OtherRows(f"the number of rows was {count}, and is {run.settings['row_count']}")
        return RowChanges()
    changes = match_rows(rows, run.rows)
    if changes.kept is not None:
        run.dropped, lost = all_dropped(saved.dropped, len(rows), changes.kept), len(rows) - len(changes.kept)
        account.append(f"Changed: {lost:,} of {len(rows):,} rows are gone. The others keep their order.")
    if changes.edited:
        first = changes.number(min(changes.edited))
        account.append(f"Changed: the content of {len(changes.edited):,} row(s), the first being row {first} (from 0).")
    return changes


def _other_weights(saved: Identity, run: Identity, reference_is_saved: bool) -> list[str]:
    old, new = saved.weights, run.weights
    if not old:
        return []
    model = f"(model_name_or_path was {_shown(saved.settings['model_name_or_path'])})"
    if old["trainable"] != new["trainable"]:
        return [f"the trainable weights have other names or shapes {model}"]
    if old["start"] != new["start"] and run.settings["lora"]:
        return [f"the adapter's base model has other weights {model}"]
    judged_by = "reference" if old["reference"] else "start"  # a reference that is new must be the first model
    if new["reference"] and not reference_is_saved and old[judged_by] != new[judged_by]:
        return [f"the reference model has other weights {model}"]
    return []


def _unchecked(saved: Identity, run: Identity) -> list[str]:
    unrecorded = {
        "the weights of the starting and the reference model": not saved.weights,
        "the content and order of the rows": saved.rows is None or run.rows is None,
        "the model, data and reward flags": "dataset_name" not in saved.settings and not saved.weights,
        "the training flags": "seed" not in saved.settings,
    }
    return [what for what, is_missing in unrecorded.items() if is_missing]


def _refuse(checkpoint: Path, faults: list[str], remedy: str) -> None:
    if faults:
        lines = "".join(f"  {fault}\n" for fault in faults)
        raise CheckpointError(f"{checkpoint} cannot be resumed with these changes:\n{lines}Undo them, or {remedy}.")


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE // 2]}...{text[-LONGEST_VALUE // 2 :]}"
