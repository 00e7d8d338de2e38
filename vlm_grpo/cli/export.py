"""Write a run's model as one folder that Transformers and vLLM load as it is. A LoRA adapter is merged in float32."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_grpo.atomic import written_whole
from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import flag
from vlm_grpo.terminal import printable

logger = logging.getLogger(__name__)


@dataclass
class ExportFlags:
    run: Path = flag(None, "A run's output_dir, a checkpoint, or an adapter's folder.", positional=True, metavar="RUN")
    output: Path = flag(None, "A new or empty folder.", required=True)
    dtype: str | None = flag(
        None, "Default: as saved, or float32 for an adapter.", choices=["float32", "bfloat16", "float16"]
    )
    model_revision: str | None = flag(None, "The base model's branch, tag or commit (default: the adapter's).")
    trust_remote_code: bool = flag(False, "Run the code that comes with the model.")


def main(argv: list[str]) -> int:
    args, _ = parse_command(ExportFlags, "vlm-grpo export", __doc__, argv)
    _check_folders(args.run, args.output)
    _export(args)
    print(printable(args.output))
    return 0


def _check_folders(run: Path, output: Path) -> None:
    if not any((run / name).is_file() for name in ("adapter_config.json", "config.json")):
        if checkpoints := sorted(run.glob("checkpoint-*"), key=lambda path: path.stat().st_mtime):
            raise ConfigError(f"{run} has no final model yet. Give one of its checkpoints, such as {checkpoints[-1]}.")
        raise ConfigError(f"{run} holds no model and no adapter. Give a run's output_dir, or one of its checkpoints.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"{output} already exists. Give --output a new or empty folder.")


def _export(args: ExportFlags) -> None:
    import torch
    from safetensors import SafetensorError

    from vlm_grpo.checkpoints.folders import share_weights
    from vlm_grpo.families.adapters import LOST_SHARE, adapter_config, merge
    from vlm_grpo.families.pretrained import load_config, load_model, load_processor

    run, dtype = str(args.run), getattr(torch, args.dtype or "float32")
    source: dict[str, Any] = {"trust_remote_code": args.trust_remote_code, "revision": args.model_revision}
    config = load_config(run, **source)
    processor = load_processor(run, config, **source)
    if adapter_config(run):
        model, lost = merge(load_model(run, torch.float32, **source), dtype)
        if dtype == torch.float32 and lost >= LOST_SHARE:
            print(
                f"Load this model in float32. In bfloat16, which vLLM uses by default, {lost:.0%} of the weights that "
                "the adapter changes round back to their old values.",
                file=sys.stderr,
            )
    else:
        model = load_model(run, args.dtype or "auto", **source)
        if args.dtype and dtype not in (torch.float32, config.dtype):
            logger.warning(f"Saving in {args.dtype} rounds the trained weights, which can undo a small update.")
    try:
        output = args.output.resolve()
        output.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(output) as folder:
            model.save_pretrained(folder)
            processor.save_pretrained(folder)
            share_weights(folder)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Cannot write {args.output} ({error}). Free space, or choose another --output.") from error
