"""What a checkpoint records of its run, so that a resume can tell whether it is the same one."""

from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from vlm_grpo.checkpoints import version1
from vlm_grpo.checkpoints.digests import DIGEST_BYTES, digest, row_digests, values_digest
from vlm_grpo.checkpoints.folders import Settings, read_manifest
from vlm_grpo.data import DataArguments
from vlm_grpo.data.load import scan_train_set
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.flags import flags_of
from vlm_grpo.runlog.facts import RunFacts
from vlm_grpo.runlog.settings import shareable

ROWS_FILE = "row_digests.bin"
LAYOUT = ("ranks", "zero_stage", "lora", "num_generations", "learning_rate")  # in the manifest of every version
UNCOMPARED_IN_ADAPTER = (
    *("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version", "runtime_config"),
    "init_lora_weights",
)


@dataclass
class Identity:
    settings: Settings  # as JSON holds them
    weights: dict[str, str | None]  # digests: `start`, `reference`, and the shapes of the `trainable` ones
    rows: list[bytes] | None  # each training row's digest, if they can be read ahead
    inherited: Settings = field(default_factory=dict)  # flags that are newer than the run, as they stay for it
    dropped: list[int] = field(default_factory=list)  # rows that the run began with, and has lost in resumes
    unscreened: list[bytes] | None = None  # the rows before skip_bad_rows, for a checkpoint that has no digests

    def facts(self) -> dict[str, Any]:
        """For the manifest."""
        recorded = {name: getattr(self, name) for name in ("settings", "weights", "inherited", "dropped")}
        return {name: self.settings[name] for name in LAYOUT} | recorded

    def save_rows(self, folder: Path) -> None:
        if self.rows is not None:
            (folder / ROWS_FILE).write_bytes(b"".join(self.rows))

    @classmethod
    def of(cls, checkpoint: Path) -> "Identity":
        manifest = read_manifest(checkpoint)
        if manifest["version"] == 1:
            flags, adapter = version1.flags_and_adapter(checkpoint, manifest)
            return cls(comparable(flags | {name: manifest[name] for name in LAYOUT}, adapter), weights={}, rows=None)
        joined = (checkpoint / ROWS_FILE).read_bytes() if ROWS_FILE in manifest["files"] else b""
        rows = [joined[start : start + DIGEST_BYTES] for start in range(0, len(joined), DIGEST_BYTES)] or None
        return cls(manifest["settings"], manifest["weights"], rows, manifest["inherited"], manifest["dropped"])


def identify(
    model: PreTrainedModel,
    args: TrainingArguments,
    facts: RunFacts,
    given: Settings,
    weights: dict[str, str | None],
    checkpoint: Path | None,
    ranks: Ranks,
) -> Identity:
    """Of the run that is about to start. `weights` is from `given_weights`, and `checkpoint` the one to resume."""
    adapters = getattr(model, "peft_config", {})
    adapter = next((config.to_dict() for name, config in adapters.items() if name != "ref"), None)
    held_out = [row for rows in facts.validation_sets.values() for row in row_digests(rows.dataset, ranks) or ()]
    flags = {"model_name_or_path": model.config.name_or_path, **facts.given, **args.to_dict(), **facts.flags, **given}
    flags |= {
        "accuracy_reward": facts.accuracy_reward,
        "ranks": ranks.size,
        "zero_stage": args.deepspeed_plugin and args.deepspeed_plugin.zero_stage,
        "lora": bool(adapters),
        "num_generations": getattr(args, "num_generations", None),
        "row_count": len(facts.examples) if isinstance(facts.examples, Sized) else None,
        "validation_rows": digest(held_out),
    }
    parts = [row_digests(rows.dataset, ranks) for rows in facts.training_sets]
    rows = None if None in parts else [row for part in parts for row in part or ()]
    shapes = {name: list(getattr(w, "ds_shape", w.shape)) for name, w in model.named_parameters() if w.requires_grad}
    trainable = digest(f"{name}{shape}".encode() for name, shape in shapes.items())
    identity = Identity(comparable(flags, adapter), weights | {"trainable": trainable}, rows)
    if checkpoint:
        identity.inherited = inherited_flags(checkpoint)
        if facts.flags.get("skip_bad_rows") and read_manifest(checkpoint)["version"] == 1:
            identity.unscreened = row_digests(scan_train_set(flags_of(DataArguments, flags)), ranks)
    return identity


def inherited_flags(checkpoint: Path) -> Settings:
    """A run that is older than a flag goes on as it began, through every later resume."""
    older = {} if "show_context" in Identity.of(checkpoint).settings else {"show_context": False}
    return older | read_manifest(checkpoint).get("inherited", version1.INHERITED)


def comparable(flags: Settings, adapter: dict[str, Any] | None) -> Settings:
    """The flags as JSON holds them, with the adapter's real settings in the place of those that asked for it."""
    settings = {name: value for name, value in flags.items() if not name.startswith("lora_")}
    for name, value in (adapter or {}).items():
        if name not in UNCOMPARED_IN_ADAPTER:
            listed = sorted(value, key=str) if isinstance(value, set | list) else value
            settings["lora_" + name.removeprefix("lora_")] = listed
    with suppress(KeyError):
        settings["update_size"] = flags["per_device_train_batch_size"] * flags["gradient_accumulation_steps"]
    return shareable(settings)


def given_weights(
    model: nn.Module, reference: nn.Module | None, has_reference: bool, ranks: int
) -> dict[str, str | None]:
    """Digests of the starting and the reference model, from before anything changes their weights."""
    named = list(model.named_parameters())
    adapters = {f".{name}." for name in getattr(model, "peft_config", ())}
    start = values_digest((w for name, w in named if not any(adapter in name for adapter in adapters)), ranks)
    if reference is not None:
        return {"start": start, "reference": values_digest(reference.parameters(), ranks)}
    if ".ref." in adapters:  # a new adapter's A is random, and makes no difference while its B is 0
        kept = (weight for name, weight in named if ".ref." in name and ".lora_A." not in name)
        return {"start": start, "reference": values_digest(kept, ranks)}
    return {"start": start, "reference": start if has_reference else None}  # the policy without its adapter
