"""Say whether a run of `train` fits in memory. This takes the same flags, and needs no weights and no GPU."""

import argparse
import json
import re
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_grpo.cli.help import answer_help
from vlm_grpo.config.train import TrainFlags
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import Check, at_least, flag, flags_of
from vlm_grpo.terminal import show

if TYPE_CHECKING:
    from vlm_grpo.planning.plan import Plan
    from vlm_grpo.planning.run import Run

MAIN_FLAGS = """
    gpus ranks machines gpu_memory_gb json
    model_name_or_path dataset_name deepspeed use_vllm vllm_mode num_generations per_device_train_batch_size
    gradient_accumulation_steps max_tokens_per_micro_batch max_prompt_length max_completion_length max_pixels beta
    freeze_vision_tower use_peft
"""
ONE_GPU = Check(lambda size: 0 < size < float("inf"), "one GPU's memory, such as 80")


@dataclass
class PlanArguments:
    gpus: int | None = flag(None, "All your GPUs. The plan chooses the ranks, ZeRO and the engine.", at_least(1))
    ranks: int | None = flag(
        None, "GPUs that train, not counting vLLM's own. Default: as in a recipe's script, or 1.", at_least(1)
    )
    machines: int = flag(1, "The machines that share those ranks. Each has its own dedicated vLLM.")
    gpu_memory_gb: float | None = flag(
        None, "The memory of one GPU, such as 24 or 80. Default: this machine's, or 80.", ONE_GPU
    )
    json: bool = flag(False, "Print the plan as JSON.")


def main(argv: list[str]) -> int:
    answer_help("vlm-grpo plan", __doc__, argv, MAIN_FLAGS, TrainFlags, PlanArguments)
    lists_flags = {"--help-all", "--help_all"} & set(argv)
    with redirect_stdout(sys.stdout if lists_flags else sys.stderr):  # DeepSpeed logs to stdout, even as it is imported
        plan, as_json = _plan(argv)
    show(json.dumps(plan.as_json(), indent=2) if as_json else plan)
    return 0 if plan.memory.fits else 1


def _plan(argv: list[str]) -> tuple["Plan", bool]:
    from vlm_grpo.cli.trainers import read_flags
    from vlm_grpo.data import DataArguments
    from vlm_grpo.training.build import FLAG_GROUPS, ModelArguments
    from vlm_grpo.training.dry_run import dry_run
    from vlm_grpo.training.inputs import completed

    given = completed(read_flags("vlm-grpo plan", (PlanArguments, *FLAG_GROUPS), argv, MAIN_FLAGS.split()))
    own, launch = flags_of(PlanArguments, given), _as_its_script_launches(argv)
    values = given if own.gpus else launch | given
    plan = dry_run(flags_of(ModelArguments, values), flags_of(DataArguments, values), values)
    if advice := plan.advice:
        plan.commands = [*advice.installs, _train_command([*argv, *advice.words], values | advice.flags, advice.run)]
    return plan, own.json


def _train_command(argv: list[str], values: dict[str, Any], run: "Run") -> str:
    """The planned run as `train` takes it: the launcher, and not a flag, says how many ranks there are."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ["deepspeed", *(field.name for field in fields(PlanArguments))]:
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, nargs="?")
    words, ranks, machines = parser.parse_known_args(argv)[1], run.ranks, run.machines
    if deepspeed := values.get("deepspeed"):  # it may come from the recipe's script
        words += ["--deepspeed", deepspeed if isinstance(deepspeed, str) else json.dumps(deepspeed)]
    place = f'--nnodes {machines} --node_rank "$MACHINE_RANK" --master_addr "$MAIN_IP" ' if machines > 1 else ""
    launcher = f"torchrun {place}--nproc_per_node {ranks // machines} -m vlm_grpo"
    return f"{'vlm-grpo' if ranks == 1 and deepspeed in (None, 'none') else launcher} train {shlex.join(words)}"


def _as_its_script_launches(argv: list[str]) -> dict[str, Any]:
    """A recipe does not say how it is launched. The script beside it does, if it ends in launch/distributed.sh."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action="append", default=[])
    for recipe in parser.parse_known_args(argv)[0].config:
        script = Path(recipe).expanduser().with_suffix(".sh")
        text = script.read_bytes() if script.is_file() else b""
        if match := re.search(rb'RANKS:-(\d+).*distributed\.sh"? *(sft\b)?', text):
            if match[2]:
                raise ConfigError(f"{recipe} is a recipe for `sft`, and `plan` covers only `train`.")
            return {"ranks": int(match[1]), "deepspeed": "zero3"}
    return {}
