"""Checkpoint folders: written whole or not at all, found again, and never lost to a new run by accident."""

import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from vlm_grpo.checkpoints.digests import file_digest
from vlm_grpo.errors import CheckpointError, check_version
from vlm_grpo.families.pretrained import OUTDATED
from vlm_grpo.families.stored import BASE_DIGEST
from vlm_grpo.runlog.events import has_run

VERSION = 3
MANIFEST = "vlm_grpo.json"
STAGING = ".saving"  # in output_dir; a checkpoint is written here, then renamed into place
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
MODEL_FILES = (*WEIGHT_FILES, "adapter_config.json", BASE_DIGEST)
UNREADABLE = (OSError, ValueError, KeyError, TypeError)  # what a missing or damaged manifest raises
ONLY_MODEL = "holds only a model (save_only_model), with no optimiser state."
DIGESTED_END = 1 << 20  # bytes, which is all of a small file. Reading whole models would slow every save.
# Torch raises a plain RuntimeError both for a lost peer and for a full disk.
LOST_RANK = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)
FAILED_WRITE = re.compile(r"inline_container|PytorchStreamWriter|iostream|cannot be opened|No space|quota")

Settings = dict[str, Any]
Request = str | os.PathLike | bool | None  # a value of resume_from_checkpoint


def find_checkpoint(request: Request, output_dir: Path, overwrite: bool) -> Path | None:
    """The checkpoint to resume, or None for a new run. Raises rather than let that harm an earlier run."""
    if request and str(request).lower() not in ("auto", "true", "false"):
        checkpoint = Path(request)  # type: ignore[arg-type]
        if fault := _fault(checkpoint):
            has_model = checkpoint.is_dir() and _model_files(checkpoint)
            use_weights = f" To use its weights alone, {anew(checkpoint)}." if has_model else ""
            raise CheckpointError(f"{fault} Give a whole checkpoint-N folder, or `auto`.{use_weights}")
        if not lies_in(checkpoint, output_dir):
            _refuse_earlier_run(output_dir, overwrite)
        return _sparing_later_ones(checkpoint, output_dir, overwrite)
    if not request or str(request).lower() == "false":
        _refuse_earlier_run(output_dir, overwrite)
        return None
    newest, faults = newest_whole(output_dir)
    if newest:
        return _sparing_later_ones(newest, output_dir, overwrite)
    if faults:  # with `overwrite` too: they may be all that is left of a long run
        raise CheckpointError(
            f"No checkpoint in {output_dir} can be resumed, and nothing was deleted.\n"
            + "".join(f"  {fault}\n" for fault in faults)
            + f"To go on from the weights of one, {anew('CHECKPOINT')}. To delete them and start again, pass "
            "--overwrite_output_dir without --resume_from_checkpoint."
        )
    if _model_files(output_dir):  # a log alone is a run that died before its first save, which starts again
        _refuse_earlier_run(output_dir, overwrite)
    return None


def lies_in(checkpoint: Path | None, output_dir: Path) -> bool:
    return checkpoint is not None and checkpoint.resolve().parent == output_dir.resolve()


def newest_whole(output_dir: Path) -> tuple[Path | None, list[str]]:
    """The checkpoint that `auto` takes, and what is wrong with each later one.

    Not the highest step: after a resume from an early checkpoint, those beyond it belong to the abandoned run.
    """
    faults: list[str] = []
    for folder in sorted(_checkpoints(output_dir), key=_saved_at, reverse=True):
        if (fault := _fault(folder)) is None:
            return folder, faults
        faults.append(fault)
    return None, faults


def _sparing_later_ones(checkpoint: Path, output_dir: Path, overwrite: bool) -> Path:
    """A run that goes on from an earlier checkpoint would replace the later ones as it saves."""
    later = [path for path in _checkpoints(output_dir) if _saved_at(checkpoint) < _saved_at(path) and _is_intact(path)]
    if later and not overwrite:
        raise CheckpointError(
            f"Going on from {checkpoint} would replace later checkpoints in {output_dir}: "
            f"{', '.join(path.name for path in sorted(later, key=_saved_at))}. To keep them, pass a new --output_dir "
            f"and --resume_from_checkpoint {checkpoint}. To replace them, pass --overwrite_output_dir."
        )
    return checkpoint


def mark_outdated(checkpoint: Path) -> None:
    """A finished run that is extended keeps its old final model until it ends again."""
    for folder in filter(_model_files, [checkpoint.parent, checkpoint.parent / "adapter"]):  # the second is sft's
        with suppress(OSError):
            (folder / OUTDATED).write_text(f"The run went on after this model, up to {checkpoint.name}.\n")


def anew(checkpoint: Path | str) -> str:
    """The remedy that is left when a checkpoint cannot be resumed."""
    return f"start a new run with --model_name_or_path {checkpoint}, a new --output_dir and no --resume_from_checkpoint"


def clear_earlier_run(output_dir: Path, resumes: bool, source_model: Path) -> None:
    """Remove what a later `auto` or `from_pretrained` could mistake for this run's. Call after `find_checkpoint`."""
    shutil.rmtree(output_dir / STAGING, ignore_errors=True)
    if resumes:
        return
    folders, files = _checkpoints(output_dir), _model_files(output_dir)
    if source_model.resolve() in [path.resolve() for path in [*folders, *[output_dir] * bool(files)]]:
        raise CheckpointError(
            f"Overwriting {output_dir} would delete the model that this run starts from, {source_model}, which a "
            "resume needs as the reference. Choose another --output_dir."
        )
    for folder in folders:
        folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
    for file in files:
        file.unlink()
    (output_dir / OUTDATED).unlink(missing_ok=True)


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    manifest = json.loads((checkpoint / MANIFEST).read_text())
    check_version(int(manifest["version"]), VERSION, checkpoint, CheckpointError)
    return manifest


def rotate(output_dir: Path, limit: int | None, best: str | None) -> None:
    """Delete the oldest checkpoints beyond `limit`. The newest, the best, and any that are not ours or whole, stay."""
    if not limit or limit < 0:
        return
    ours = sorted((folder for folder in _checkpoints(output_dir) if _is_intact(folder)), key=_saved_at)
    spare = [folder for folder in ours[:-1] if best is None or folder.resolve() != Path(best).resolve()]
    for folder in spare[: max(0, len(ours) - limit)]:
        shutil.rmtree(folder, ignore_errors=True)


def share_weights(folder: Path) -> None:
    """safetensors writes with mode 600 whatever the umask, so colleagues could read all of a model but its weights."""
    for path in [*folder.glob("*.safetensors"), *folder.glob("*/adapter_model.safetensors")]:
        with suppress(OSError):  # some file systems have no modes
            path.chmod(path.parent.stat().st_mode & 0o666)


@contextmanager
def model_written_whole(folder: Path) -> Iterator[Path]:
    """A scratch folder for a model's files. They replace those in `folder` once all are written, the config last."""
    scratch = folder / STAGING / "model"
    with explained(scratch.parent, f"the model into {folder}"):
        scratch.mkdir(parents=True, exist_ok=True)
        yield scratch
        share_weights(scratch)
        files = [path for path in scratch.rglob("*") if path.is_file()]
        _flush(files)
        outdated = set(_model_files(folder)) - {folder / path.name for path in files}  # such as other shards
        for path in sorted(files, key=lambda path: path.name in ("config.json", "adapter_config.json")):
            (target := folder / path.relative_to(scratch)).parent.mkdir(exist_ok=True)
            path.replace(target)
        for path in [*outdated, folder / OUTDATED]:
            path.unlink(missing_ok=True)
        shutil.rmtree(scratch.parent)


@contextmanager
def explained(checkpoint: Path, what: str | None = None) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and LOST_RANK.search(str(error)):
            cause, remedy = "another rank has died or stalled", "Look for that rank's message or an out-of-memory kill"
        elif isinstance(error, RuntimeError) and not FAILED_WRITE.search(str(error)):
            cause, remedy = "the save failed", "Fix the cause"
        else:
            cause = f"its disk, with {shutil.disk_usage(checkpoint.parent).free / 1e9:.1f} GB free, refused a write"
            remedy = "Make room for one more checkpoint"
        shutil.rmtree(checkpoint.parent / STAGING, ignore_errors=True)
        raise CheckpointError(
            f"Could not write {what or checkpoint}: {cause} ({error}). Earlier checkpoints are intact. {remedy}, "
            "then go on with --resume_from_checkpoint auto."
        ) from error


def publish(folder: Path, checkpoint: Path, facts: Settings) -> None:
    """Add the manifest to a staging folder, which becomes `checkpoint` in one rename."""
    manifest = {"version": VERSION, **facts}
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    manifest["files"] = {name: path.stat().st_size for name, path in paths.items()}
    manifest["digests"] = {name: file_digest(path, DIGESTED_END) for name, path in paths.items()}
    (folder / MANIFEST).write_text(json.dumps({**manifest, "saved_at": time.time()}, indent=1))
    _flush([*folder.rglob("*"), folder])
    if checkpoint.exists():
        checkpoint.rename(folder.with_name("replaced"))
    folder.rename(checkpoint)
    shutil.rmtree(folder.parent)


def _flush(paths: list[Path]) -> None:
    """Or a power cut could keep a rename and lose the contents."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _fault(checkpoint: Path) -> str | None:
    """Why this folder cannot be resumed, if it cannot."""
    if not checkpoint.is_dir():
        return f"There is no checkpoint at {checkpoint}."
    if not (checkpoint / MANIFEST).is_file():
        if _checkpoints(checkpoint):
            return f"{checkpoint} is a run's folder, not one of its checkpoint-N folders."
        if _model_files(checkpoint):
            return f"{checkpoint} holds only a model, not the whole state of a vlm-grpo run ({MANIFEST} is missing)."
    try:
        manifest = read_manifest(checkpoint)
        if not manifest["resumable"]:
            return f"{checkpoint} {ONLY_MODEL}"
        for name, size in manifest["files"].items():
            path, digest = checkpoint / name, manifest.get("digests", {}).get(name)
            has_size = path.is_file() and path.stat().st_size == size
            if not has_size or (digest and digest != file_digest(path, DIGESTED_END)):
                return f"{checkpoint} is not whole: {name} is missing or has changed."
    except UNREADABLE as error:
        return f"{checkpoint} is not whole: it cannot be read ({type(error).__name__}: {error})."
    return None


def _is_intact(checkpoint: Path) -> bool:
    return (fault := _fault(checkpoint)) is None or ONLY_MODEL in fault


def _saved_at(checkpoint: Path) -> float:
    try:
        return float(read_manifest(checkpoint)["saved_at"])
    except UNREADABLE:
        return math.inf  # it may be the newest, so it must be named


def _refuse_earlier_run(output_dir: Path, overwrite: bool) -> None:
    folders, has_model = _checkpoints(output_dir), _model_files(output_dir)
    if not overwrite and (has_run(output_dir) or folders or has_model):
        can_resume = newest_whole(output_dir)[0] is not None or not (folders or has_model)
        raise CheckpointError(
            f"{output_dir} already holds a run or a model. Choose another --output_dir, "
            f"{'go on with --resume_from_checkpoint auto, ' * can_resume}or replace it with --overwrite_output_dir."
        )


def _checkpoints(output_dir: Path) -> list[Path]:
    return [path for path in sorted(output_dir.glob("checkpoint-*")) if path.is_dir() and path.name[11:].isdigit()]


def _model_files(folder: Path) -> list[Path]:
    return [path for pattern in MODEL_FILES for path in folder.glob(pattern)]
