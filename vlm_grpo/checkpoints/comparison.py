"""Compares a run with the checkpoint that it resumes. Each difference works and is listed, or is refused by name."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_grpo.checkpoints import flags, lock
from vlm_grpo.checkpoints.flags import among, with_rule
from vlm_grpo.checkpoints.folders import anew, find_checkpoint, newest_whole, read_manifest
from vlm_grpo.checkpoints.identity import Identity, inherited_flags
from vlm_grpo.checkpoints.rows import OtherRows, RowChanges, match_rows
from vlm_grpo.errors import CheckpointError
from vlm_grpo.flags import HARMLESS, REBATCHES, REORDERS, SCREENS
from vlm_grpo.sampling.uniform import all_dropped

LONGEST_VALUE = 100  # characters
EXPLAINED = {
    "update_size": "per_device_train_batch_size × gradient_accumulation_steps",
    "validation_rows": "the validation rows' digest",
}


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


def check_before_loading(args: Any) -> None:
    """For a command, before it reads rows or weights: the folder's faults, and the flags that an old run keeps."""
    output_dir = Path(args.output_dir)
    if args.process_index == 0 and output_dir.is_dir():
        with lock.held(output_dir):
            pass
    if checkpoint := find_checkpoint(args.resume_from_checkpoint, output_dir, args.overwrite_output_dir):
        vars(args).update(inherited_flags(checkpoint))


def compare(checkpoint: Path, run: Identity, *, new_order: bool, reference_is_saved: bool) -> Resume:
    """Also gives `run` what it inherits. With `new_order`, the saved position in the data is not used."""
    saved = Identity.of(checkpoint)
    old, new = saved.settings, run.settings
    if (old["num_generations"] is None) != (new["num_generations"] is None):
        command = "sft" if old["num_generations"] is None else "train"
        raise CheckpointError(f"{checkpoint} was saved by `{command}`. Resume it with that, or {anew(checkpoint)}.")
    names = flags.changed(old, new)
    resume = Resume(checkpoint, old["learning_rate"], new_validation=flags.changes_validation(names, new))
    resume.validation_due = read_manifest(checkpoint).get("validation_due", False) and new["eval_strategy"] != "no"
    harmless = with_rule(names, HARMLESS)
    resume.stale = [name for name in names if name not in harmless]
    resume.account = [f"Passed over: {fault}" for fault in newest_whole(checkpoint.parent)[1]]

    def listed(chosen: list[str]) -> list[str]:
        return [f"{EXPLAINED.get(name, name)} was {_shown(old[name])}, and is {_shown(new[name])}" for name in chosen]

    faults = listed(flags.fixed(names, old, new)) or _other_weights(saved, run, reference_is_saved)
    other_adapter = old["lora"] and among(names, "lora lora_*")  # a run from its folder would keep its shape
    merged = f"merge the adapter with `vlm-grpo export {checkpoint} --output DIR`, and {anew('DIR')}"
    _refuse(checkpoint, faults, merged if other_adapter else anew(checkpoint))
    batch, faults = with_rule(names, REBATCHES), []
    if not new_order:
        faults = listed(with_rule(names, REORDERS) + batch)
        try:
            resume.rows = _match(saved, run, resume.account)
        except OtherRows as difference:
            faults.append(f"the training data differs: {difference}")
            faults += listed(with_rule(names, SCREENS)) if old.get("skip_bad_rows") else []
    elif new["max_steps"] <= 0:  # the end is counted in epochs, of which the steps so far would be another share
        faults = listed(batch)
    to_add = "--ignore_data_skip and --max_steps" if batch else "--ignore_data_skip"
    _refuse(checkpoint, faults, f"pass {to_add} to keep the weights and the optimiser and start the data order again")

    resume.account += [f"Changed: {change}." for change in listed(names)] or ["No flag has changed."]
    if new_order:
        resume.account.append("The data order starts again, and unused rollouts are dropped (ignore_data_skip).")
    if saved.weights and saved.weights["start"] != run.weights["start"]:
        resume.account.append("Changed: the model that was loaded. The checkpoint's weights replace its own.")
    resume.account += [
        f"Kept: {name} stays {_shown(value)}, since the run is older than that flag."
        for name, value in run.inherited.items()
    ]
    if resume.validation_due:
        resume.account.append("This step's validation had not finished, so it comes first.")
    if unchecked := _unchecked(saved, run):
        resume.account.append(f"Could not be checked: {', '.join(unchecked)}.")
    run.weights = run.weights | {name: value for name, value in saved.weights.items() if value}
    return resume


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
    if new["reference"] and not reference_is_saved:
        judged_by = "reference" if old["reference"] else "start"  # a reference that is new must be the first model
        if old[judged_by] != new[judged_by]:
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


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE // 2]}...{text[-LONGEST_VALUE // 2 :]}"
