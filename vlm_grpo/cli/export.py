"""Write a run's model as one folder that Transformers and vLLM load as it is. A LoRA adapter is merged in float32."""

from dataclasses import dataclass
from pathlib import Path

from vlm_grpo.atomic import is_empty_folder, written_whole
from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import flag
from vlm_grpo.terminal import printable


@dataclass
class ExportFlags:
    run: Path = flag(None, "A run's output_dir, a checkpoint, or an adapter's folder.", positional=True, metavar="RUN")
    output: Path = flag(None, "A new or empty folder.", required=True)
    dtype: str | None = flag(None, "Default: one that loses nothing.", choices=["float32", "bfloat16", "float16"])
    model_revision: str | None = flag(None, "The base model's branch, tag or commit (default: the adapter's).")
    trust_remote_code: bool = flag(False, "Run the code that comes with the model.")


def main(argv: list[str]) -> int:
    args, _ = parse_command(ExportFlags, "vlm-grpo export", __doc__, argv)
    _check_folders(args.run, args.output)
    import torch  # only now, so that --help and a mistake do not wait for it
    from safetensors import SafetensorError

    from vlm_grpo.checkpoints.export import export

    try:
        output = args.output.resolve()
        output.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(output) as folder:
            dtype = getattr(torch, args.dtype) if args.dtype else None
            export(args.run, folder, dtype, args.trust_remote_code, args.model_revision)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Cannot write {args.output} ({error}). Free space, or choose another --output.") from error
    print(printable(args.output))
    return 0


def _check_folders(run: Path, output: Path) -> None:
    if not any((run / name).is_file() for name in ("adapter_config.json", "config.json")):
        if checkpoints := sorted(run.glob("checkpoint-*"), key=lambda path: path.stat().st_mtime):
            raise ConfigError(f"{run} has no final model yet. Give one of its checkpoints, such as {checkpoints[-1]}.")
        raise ConfigError(f"{run} holds no model and no adapter. Give a run's output_dir, or one of its checkpoints.")
    if output.exists() and not is_empty_folder(output):
        raise ConfigError(f"{output} already exists. Give --output a new or empty folder.")
