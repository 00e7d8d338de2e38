"""Reading a checkpoint of format version 1, which records neither its flags nor digests of its rows and weights."""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from vlm_grpo.checkpoints.folders import Settings, anew
from vlm_grpo.errors import CheckpointError, DataError
from vlm_grpo.runlog import read_events

# Flags that came later and change what a run learns by default, with the value that such a run keeps.
INHERITED = {"show_options": False}


def flags_and_adapter(checkpoint: Path, manifest: dict[str, Any]) -> tuple[Settings, dict[str, Any] | None]:
    """Such a checkpoint has the trainer's arguments. The model, data and reward flags are in the run log beside it."""
    flags: Settings = {}
    with suppress(DataError):
        for event in read_events(checkpoint.parent):
            if event.kind == "start" and event.time <= manifest["saved_at"]:
                flags = event.data["config"]
    pickled = _pickled_arguments(checkpoint / "training_args.bin")
    changed_to_save = ("save_total_limit", "push_to_hub", "eval_on_start")
    flags |= {name: value for name, value in pickled.items() if name not in changed_to_save}
    if "progress_0.pt" in manifest["files"]:
        sampler = torch.load(checkpoint / "progress_0.pt", "cpu", weights_only=True)["sampler"]
        flags["row_count"] = sampler["rows"] if sampler["rows"] > 1 else None  # a stream's is 1
    adapter_file = checkpoint / "adapter_config.json"
    adapter = json.loads(adapter_file.read_text()) if adapter_file.exists() else None
    return flags, adapter


class _Inert:
    """Stands for every class and function that a pickle names, so that reading it runs none of them."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def _pickled_arguments(path: Path) -> Settings:
    """The plain values and enum members among them."""

    def member_value(member: Any) -> Any:
        (value,) = member._arguments
        return value

    settings = {}
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # the resume then says what it could not compare
        pickled = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        for name, value in vars(_InertUnpickler(archive.open(pickled)).load()).items():
            with suppress(AttributeError, TypeError, ValueError):
                settings[name] = json.loads(json.dumps(value, default=member_value))
    return settings


@contextmanager
def must_fit(what: str, checkpoint: str | None) -> Iterator[None]:
    """Such a checkpoint does not record its weights' names and shapes, so only loading shows that they differ."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not any(sign in str(error) for sign in ("loading state_dict", "loaded state dict")):
            raise
        raise CheckpointError(
            f"The {what} in {checkpoint} cannot be loaded into this model ({str(error)[:300]}). Resume with the model "
            f"and the trainable weights that the run began with, or {anew(str(checkpoint))}."
        ) from error
