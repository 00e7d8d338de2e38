"""The flags of a command that samples and grades completions outside training. They have the trainer's names."""

from collections.abc import Collection
from typing import Any, TypeVar

from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.config.policy import PolicyFlags
from vlm_grpo.errors import ConfigError

Flags = TypeVar("Flags", bound=PolicyFlags)


def parse_policy_flags(
    kind: type[Flags], prog: str, description: str | None, argv: list[str], ignored: Collection[str]
) -> tuple[Flags, dict[str, Any]]:
    usage = "%(prog)s --model_name_or_path X --dataset_name X [flags]"
    # A recipe's share of GPU memory may leave room for a trainer, and there is none here.
    args, typed = parse_command(kind, prog, description, argv, usage, (*ignored, "vllm_gpu_memory_utilization"))
    if not args.model_name_or_path:
        raise ConfigError("No model was given. Pass --model_name_or_path with a Hub name or a folder.")
    if not args.use_vllm and (idle := [name for name in typed if name.startswith("vllm_")]):
        raise ConfigError(f"--{idle[0]} has no effect without vLLM. Add --use_vllm true, or drop it.")
    return args, typed
