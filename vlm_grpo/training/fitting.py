"""How training uses the plan: it refuses what cannot fit, resolves `auto`, and rehearses."""

import logging
import os
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import psutil
import torch
from accelerate import Accelerator
from torch import nn
from transformers import GradientCheckpointingLayer, TrainerCallback

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.base import Engine
from vlm_grpo.engines.hf.engine import TransformersEngine
from vlm_grpo.errors import ConfigError, TrainingError
from vlm_grpo.grpo.batches import Trajectories, Trajectory
from vlm_grpo.grpo.passes import Passes
from vlm_grpo.planning.activations import BatchSize, largest_batch, update_tokens
from vlm_grpo.planning.engine import VLLMGpu
from vlm_grpo.planning.layouts import Layout, remedy
from vlm_grpo.planning.lengths import Lengths, Rows, longest_prompts
from vlm_grpo.planning.memory import memory_of, pass_bytes
from vlm_grpo.planning.model import Adapter, empty_model, model_from_config
from vlm_grpo.planning.run import GIB, Run, bits_of
from vlm_grpo.random_state import random_state_kept
from vlm_grpo.records import Completion, Prompt
from vlm_grpo.terminal import tell

LEAST_RESERVE = 1.0 * GIB  # on a GPU, no run gets by with less for CUDA and its activations
REHEARSING_DEVICES = ("cuda",)  # elsewhere it would take as long as an update, and a lack of memory kills the process

logger = logging.getLogger(__name__)


def intended_run(model: Any, adapter: Adapter, quantization: Any, args: VLMGRPOConfig, ranks: Ranks) -> Run | None:
    """From what the trainer was given, with no weight read. None if the model cannot be built: loading says why."""
    loading = (args.model_init_kwargs or {}) if isinstance(model, str) else {}
    bits = bits_of(quantization or loading.get("quantization_config"))
    known = {"quantized_bits": bits} if bits else {}
    try:
        if isinstance(model, str):
            model = empty_model(model, adapter, args.trust_remote_code, loading.get("revision"))
        elif adapter:
            known["loaded_bytes"] = model.dtype.itemsize
            model = model_from_config(model.config, args.trust_remote_code, adapter)
    except ValueError:
        return None
    return Run.of(args, model, ranks.local_size, **known)


def refuse_what_cannot_fit(
    model: Any, args: VLMGRPOConfig, ranks: Ranks, adapter: Adapter, quantization: Any, own_optimizer: bool
) -> None:
    has_device_map = isinstance(model, str) and (args.model_init_kwargs or {}).get("device_map")
    is_spread = has_device_map or len(getattr(model, "hf_device_map", ())) > 1
    with ranks.together():
        if not is_spread and (run := intended_run(model, adapter, quantization, args, ranks)):
            uses_adam = args.optim.startswith("adamw") and not own_optimizer  # another optimiser may hold far less
            if obstacle := _obstacle(run if uses_adam else run.with_flags(optim="sgd")):
                raise ConfigError(f"This run cannot fit in memory. {obstacle} {_advice(run)}")


def _obstacle(run: Run) -> str | None:
    """Only what is certain, whatever the lengths turn out to be."""
    model = run.model if run.deepspeed else run.model.with_frozen_tower()  # on text rows, it gets no gradient
    memory = memory_of(replace(run, model=model).with_flags(max_tokens_per_micro_batch=None))
    engine = memory.engine.total if run.colocated and run.on_gpu else 0
    if engine and engine < (weights := VLLMGpu.of(run).weights):
        return f"vLLM's share is {engine / GIB:.1f} GiB, and its weights are {weights / GIB:.1f} GiB."
    held = memory.resident
    if engine and run.args.vllm_enable_sleep_mode:
        held, engine = (memory.between_updates, engine) if memory.between_updates + engine > held else (held, 0)
    room = run.device_memory - LEAST_RESERVE if run.on_gpu else run.device_memory + psutil.swap_memory().total
    if held + engine <= room:
        return None
    return (
        f"The weights, gradients, optimiser and reference take at least {held / GIB:.1f} GiB per rank"
        + (f", and vLLM takes {engine / GIB:.1f} GiB" if engine else "")
        + f". The {'GPU' if run.on_gpu else 'machine'} has {run.device_memory / GIB:.1f} GiB per rank."
    )


def _advice(run: Run) -> str:
    advice = remedy([Layout(run, run.engine_gpus)])
    if advice is None or not advice.flags:
        lines = ["Use more GPUs, larger GPUs or a smaller model."]
    else:
        lines = [f"It fits with: {shlex.join(advice.words)}", *(f"That needs: {line}" for line in advice.installs)]
        if "deepspeed" in advice.flags and "LOCAL_RANK" not in os.environ:
            lines.append("Start it with `torchrun --nproc_per_node 1 -m vlm_grpo` in place of `vlm-grpo`.")
    launch = f" --ranks {run.ranks}" if run.ranks > 1 else ""  # what the launcher decided, `plan` must be told
    if run.zero.stage > 1:
        launch += f" --deepspeed zero{run.zero.stage}{'_offload' if run.zero.offloads_weights else ''}"
    return "\n".join([*lines, f"`vlm-grpo plan{launch}` with the same flags shows the parts."])


class Fitting(TrainerCallback):
    """Building it sets the token budget, and the Transformers engine's rows. Every rank must build it."""

    def __init__(
        self,
        model: Any,
        wrapped: Callable[[], nn.Module],
        passes: Passes,
        accelerator: Accelerator,
        engine: Engine,
        rows: Rows,
    ) -> None:
        """`wrapped` gives the model as the Trainer has wrapped it, once training has begun."""
        self.wrapped, self.passes, self.accelerator, self.engine = wrapped, passes, accelerator, engine
        self.ranks, self.family, args = passes.ranks, passes.family, passes.args
        has_tools = self.family.template.with_tools is not None  # from the flags, or from the trainer's arguments
        tool_images = has_tools and self.family.has_tower and args.max_tool_images > 0
        run = Run.of(args, model, self.ranks.local_size, packed=passes.packed, tool_images=tool_images)
        self.run = replace(run, device_memory=min(self.ranks.gather(run.device_memory)))
        self.rehearses = args.device.type in REHEARSING_DEVICES
        self.is_auto = args.max_tokens_per_micro_batch == "auto"
        self.prompt: Prompt | None = None
        if self.rehearses or self.is_auto or not memory_of(self.run).fits_well:
            self._look_at_data(rows)
        self._plan()

    def on_train_begin(self, *_: object, **__: object) -> None:
        if self.rehearses and self.prompt:
            self._rehearse(self.prompt)
            self.rehearses = False
        self._spare(self.memory.spared_layers)  # the Trainer has just turned checkpointing on
        if self.ranks.is_main and self.is_auto:
            spared = f", and {self.memory.spared_layers} layers are not recomputed" if self.memory.spared_layers else ""
            tell(f"max_tokens_per_micro_batch=auto is {self.memory.budget:,} tokens{spared}.")
        if self.ranks.is_main and not self.memory.fits_well:
            logger.warning(
                "Memory is tight if every completion reaches max_completion_length. By the estimate: "
                f"{self.memory.verdict} {_advice(self.run)}"
            )

    def _look_at_data(self, rows: Rows) -> None:
        """Faulty rows are left to the run, which reports them when it comes to them."""
        with self.ranks.together(), random_state_kept():  # a data set's transform may draw random numbers
            prompts = longest_prompts(rows, self.family, skips_faults=True)
        # A data set's transform may give each rank other prompts, and all ranks must act alike.
        found = self.ranks.gather(Lengths.of(prompts, self.family, self.run.lengths.completion) if prompts else None)
        if found[0] and all(found):
            self.run = replace(self.run, lengths=found[0])
            self.prompt = max(prompts, key=lambda prompt: memory_of(self._run_on(prompt)).activations)

    def _run_on(self, prompt: Prompt) -> Run:
        return replace(self.run, lengths=Lengths.of([prompt], self.family, self.run.lengths.completion))

    def _plan(self) -> None:
        self.memory = memory_of(self.run)
        if self.is_auto:
            self.passes.token_budget = self.memory.budget
        if isinstance(self.engine, TransformersEngine):
            self.engine.max_rows = self.memory.engine.rows

    def _spare(self, count: int) -> None:
        """Recompute all but the last layers, whose activations are the first to be freed."""
        if self.is_auto and self.run.checkpointed_share == 1:
            modules = self.passes.policy.get_decoder().modules()
            layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
            for number, layer in enumerate(reversed(layers)):
                layer.gradient_checkpointing = number >= count

    def _rehearse(self, prompt: Prompt) -> None:
        """Adam's state and the engine are not there yet, so the plan adds them to what is measured."""
        scale = 0.0
        # Ranks cannot go on after one runs out of memory, so the estimate is first tried on half the spared layers.
        for share in (0.5, 1) if self.memory.spared_layers else (1,):
            scale = max(scale, self._measure(prompt, int(share * self.memory.spared_layers)))
            self.run = replace(self.run, activation_scale=max(1.0, scale))
            self._plan()
        rehearsed = self.run.with_flags(max_tokens_per_micro_batch=self.memory.budget)
        spared = self.memory.spared_layers
        measured = memory_of(replace(rehearsed, tool_images=False, spared_layers=spared, activation_scale=scale))
        if (need := measured.training_peak + measured.engine.asleep + LEAST_RESERVE) > measured.device:
            raise ConfigError(
                "This run would run out of memory on long completions. Its largest micro-batch, as measured, with the "
                f"optimiser and the engine, takes {need / GIB:.1f} of {measured.device / GIB:.1f} GiB. "
                + _advice(self.run)
            )

    def _measure(self, prompt: Prompt, spared: int) -> float:
        """The memory of the largest micro-batch, over the plan's estimate of it."""
        self._spare(spared)
        run = replace(self._run_on(prompt), spared_layers=spared)
        batch = largest_batch(run, self.memory.budget)
        groups = made_up_groups(batch, prompt, self.family.tokenizer.eos_token_id, run.packed)
        accumulates = batch.tokens < update_tokens(run)
        try:
            rise = peak_rise(lambda: rehearse(self.wrapped(), groups, self.passes, self.accelerator, accumulates))
        except torch.OutOfMemoryError as error:
            least = run.lengths.prompt + run.lengths.completion
            smaller = f"Pass --max_tokens_per_micro_batch {max(least, batch.tokens // 2)}"
            raise TrainingError(
                f"The run's largest micro-batch, of {batch.tokens:,} tokens, does not fit in the GPU's memory. "
                f"{smaller if batch.tokens > least else 'Lower --max_completion_length or --max_pixels'}, and check "
                f"that no other program uses the GPU. PyTorch said: {str(error).splitlines()[0]}"
            ) from error
        copies = 2 if not run.deepspeed and run.ranks > 1 else 1  # the plan counts DDP's copy, which is there already
        gradients = 0 if run.zero.stage == 3 else self.memory.gradients / copies
        planned = pass_bytes(replace(run, tool_images=False), batch)  # the made-up completions are text
        return max(self.ranks.gather((rise - gradients) / planned))


def peak_rise(work: Callable[[], None]) -> float:
    """How far the GPU's tensors rise during `work`, in bytes. Its cache is then handed back, for a colocated engine."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    rise = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()
    return rise


def made_up_groups(batch: BatchSize, prompt: Prompt, token: int, packed: bool) -> list[Trajectories]:
    """Groups of the batch's size, on a real prompt. Padded rows each have a copy of it, so they are one group."""
    count = batch.prompts if packed else 1
    prompts = [replace(prompt, cache={}) for _ in range(count)]
    groups: list[Trajectories] = [[] for _ in range(count)]
    for number in range(batch.completions):
        length = (batch.completion_tokens + number) // batch.completions
        completion = Completion.of([token] * length, None, truncated=True)
        groups[number % count].append(Trajectory(prompts[number % count], completion, completion.loss_mask))
    return groups


def rehearse(
    model: Any, groups: list[Trajectories], passes: Passes, accelerator: Accelerator, accumulates: bool
) -> None:
    """Forwards and backwards with a loss of zero, which leaves the weights, the gradients and the run's results alone.

    `model` is as the Trainer has wrapped it. With `accumulates`, the pass finds gradients already there.
    """
    with_deepspeed = accelerator.state.deepspeed_plugin is not None
    was_training = model.training
    model.train()
    if with_deepspeed:
        model.set_gradient_accumulation_boundary(False)
    elif accumulates:
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.grad = torch.zeros_like(weight)
    with random_state_kept():  # dropout draws random numbers
        with accelerator.autocast():
            passes.cache_features(groups)
        with patch.multiple(passes, merges=False, copies=1):  # the made-up completions are equal, and fill the budget
            batches = passes.micro_batches(groups)
        for batch in batches:
            unreduced = nullcontext() if with_deepspeed else accelerator.no_sync(model)
            with unreduced, passes.scores(model, passes.policy, batch) as scores:
                loss = scores.logps.sum() * 0
                model.backward(loss) if with_deepspeed else loss.backward()
    if not with_deepspeed:  # which adds the first update's gradients to these zeros
        model.zero_grad()
    model.train(was_training)
