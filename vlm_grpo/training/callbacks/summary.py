"""What a run is about to train on, printed before the first step so that a mistake shows at once."""

import re
import textwrap
from collections.abc import Sized

from torch import nn
from transformers import TrainerState, TrainingArguments

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.errors import DataError
from vlm_grpo.families import Family
from vlm_grpo.records import Prompt
from vlm_grpo.runlog.facts import RunFacts, TaskFacts
from vlm_grpo.terminal import counted, shorten

PROMPT_CHARACTERS = 1600
REPEATED_TOKEN = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])\1{2,}")  # such as an image's placeholders


def summary(args: TrainingArguments, state: TrainerState, facts: RunFacts, model: nn.Module) -> str:
    lines = {
        "Rows": _rows(facts),
        "Batch": _batch(args),
        "Steps": _steps(args, state, facts),
        "Trainable": _trainable(model),
        "Defaults": _chosen(args),
        "Rewards": "\n           ".join(map(_rewards, facts.tasks)),
        "Tools": _tools(facts, args),
        "Prompt": "\nPrompt:    ".join(_first_prompt(task, facts.family) for task in facts.tasks),
    }
    return "\n".join(f"{label + ':':11}{text}" for label, text in lines.items() if text)


def _rows(facts: RunFacts) -> str:
    training = f"{len(facts.examples):,} for training" if isinstance(facts.examples, Sized) else "a stream for training"
    sets = [f"{len(own):,} for validation{f' ({name})' * bool(name)}" for name, own in facts.validation_sets.items()]
    return ", ".join([training, *sets])


def _batch(args: TrainingArguments) -> str:
    size, ranks = _batch_size(args), counted(args.world_size, "rank")
    if not isinstance(args, VLMGRPOConfig):
        return f"{counted(size, 'row')} per step, on {ranks}"
    rollout = f"{counted(args.prompts_per_rollout, 'prompt')} × {args.num_generations} completions per rollout"
    return f"{rollout}, {counted(size, 'completion')} per step, on {ranks}"


def _steps(args: TrainingArguments, state: TrainerState, facts: RunFacts) -> str:
    steps = f"{state.max_steps:,}" + (f", going on from step {state.global_step:,}" if state.global_step else "")
    uses_per_row = 1
    if isinstance(args, VLMGRPOConfig):
        if args.curriculum or args.dynamic_sampling_rounds:  # which rows come, and how many, depends on the rewards
            return steps
        uses_per_row = args.num_generations * args.num_iterations
    if not isinstance(facts.examples, Sized):
        return steps
    epochs = state.max_steps * _batch_size(args) / uses_per_row / len(facts.examples)
    return f"{steps} (about {float(f'{epochs:.2g}'):g} × the training rows)"


def _batch_size(args: TrainingArguments) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def _chosen(args: TrainingArguments) -> str:
    """What was chosen for this model and data, as the flags that would change it."""
    chosen = {name: getattr(value, "value", value) for name, value in getattr(args, "chosen", {}).items()}
    text = ", ".join(f"{name}={value}" for name, value in chosen.items() if value is not None)
    return "\n           ".join(textwrap.wrap(text, 105))


def _trainable(model: nn.Module) -> str:
    # Under ZeRO-3 a parameter is empty until it is gathered, and `ds_numel` is its whole size.
    sizes = [(getattr(weight, "ds_numel", weight.numel()), weight.requires_grad) for weight in model.parameters()]
    trainable, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    return f"{trainable:,} of {total:,} parameters ({100 * trainable / total:.3g}%)"


def _rewards(task: TaskFacts) -> str:
    text = " + ".join(name if weight == 1 else f"{weight:g} × {name}" for name, weight in task.rewards.items())
    text += f" (accuracy is measured by {task.accuracy_reward})" if task.accuracy_reward else ""
    text += "".join(f"\n           {line}" for line in task.golds)
    return f"{task.name}, {task.share:.0%} of the prompts: {text}" if task.name else text


def _tools(facts: RunFacts, args: TrainingArguments) -> str:
    if not facts.tools or not isinstance(args, VLMGRPOConfig):
        return ", ".join(facts.tools)
    turns = args.max_tool_calling_iterations
    limits = [] if turns is None else [f"{counted(turns, 'turn')} with calls"]
    limits += [counted(args.max_tool_images, "image"), counted(args.max_completion_length, "token")]
    return f"{', '.join(facts.tools)} (per episode, at most {', '.join(limits)})"


def _first_prompt(task: TaskFacts, family: Family) -> str:
    """Decoded from the ids, so that it shows the chat template and the image tokens as they really are."""
    try:
        prompt = family.encode(task.examples[0])
    except DataError as error:  # only this rank is here; all of them raise it when the row comes up
        return str(error)
    text = family.tokenizer.decode(prompt.ids, clean_up_tokenization_spaces=False)
    text = REPEATED_TOKEN.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text)
    lines = [f"{prompt.example.origin}: {counted(len(prompt.ids), 'token')}{_pictures(prompt)}"]
    lines += [f"  | {line}" for line in shorten(text, PROMPT_CHARACTERS).split("\n")]
    if prompt.example.solution is not None:
        lines.append(f"Answer:    {shorten(str(prompt.example.solution), 200)}")
    return "\n".join(lines)


def _pictures(prompt: Prompt) -> str:
    each = [f"image of {image.width}×{image.height}" for image in prompt.images] + [
        f"video of {counted(len(clip.frames), 'frame')} of {clip.frames[0].width}×{clip.frames[0].height} "
        f"({clip.timestamps[0]:.1f} to {clip.timestamps[-1]:.1f} s)"
        for clip in prompt.clips
    ]
    return "".join(f", {text}" for text in each[:4]) + (f" and {len(each) - 4} more" if len(each) > 4 else "")
