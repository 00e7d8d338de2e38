"""How many steps a run has, how long one takes, and how much disk space its checkpoints fill."""

from dataclasses import dataclass
from math import ceil
from typing import Any

from vlm_grpo.planning.engine import VLLMGpu
from vlm_grpo.planning.memory import Memory, optimizer_state
from vlm_grpo.planning.run import Run


@dataclass(frozen=True)
class Speed:
    """What a device is assumed to reach."""

    name: str
    operations: float  # per second, in the training passes
    bandwidth: float  # bytes per second, in decoding


GPU = Speed("an H100 at an MFU of 0.3", operations=0.3 * 989e12, bandwidth=2.3e12)
CPU = Speed("a CPU at 100 GFLOP/s", operations=100e9, bandwidth=15e9)
FLOAT32_SLOWDOWN = 15  # an H100's bf16 rate over its float32 rate
SYNC_RATE = 15e9  # bytes per second, from the ranks to vLLM
OFFLOAD_RATE = 0.5e9  # parameters per second, in a rank's optimiser step on the host
PYTHON_PER_LAYER = 1e-3  # seconds for each token that the Transformers engine decodes
MEAN_COMPLETION = 0.5  # of the limit


@dataclass(frozen=True)
class StepTime:
    """Seconds per update. A rollout's time is shared among its updates."""

    generation: float
    sync: float
    training: float
    overlapped: bool

    @property
    def total(self) -> float:
        return self.sync + (max(self.generation, self.training) if self.overlapped else self.generation + self.training)


@dataclass(frozen=True)
class Supply:
    """How dedicated engines keep the ranks supplied."""

    engines: int = 1  # on each machine
    overlap: bool = False
    max_staleness: int | None = None
    machines: int = 1

    @classmethod
    def of(cls, args: Any) -> "Supply":
        return cls(args.vllm_data_parallel_size, args.overlap_rollouts, args.max_staleness)

    def rollouts(self, run: Run) -> int:
        """That the engines work on at once."""
        return 1 if self.max_staleness is None else max(1, (self.max_staleness + 1) // run.updates_per_rollout)

    def overlaps(self, run: Run) -> bool:
        return self.overlap if self.max_staleness is None else self.rollouts(run) > 1


def step_time(run: Run, memory: Memory, supply: Supply) -> StepTime:
    speed, model = GPU if run.on_gpu else CPU, run.model
    rate = speed.operations / (FLOAT32_SLOWDOWN if run.on_gpu and run.compute_bytes == 4 else 1)
    written = run.num_generations * run.lengths.completion * MEAN_COMPLETION
    text = (model.text.parameters - model.text.idle) * model.text.depth
    # One group's multiplications and additions in a forward pass.
    tower = 2 * model.tower * run.lengths.images * model.patches_per_token
    prompt, completions = 2 * text * run.lengths.prompt, 2 * (text + model.head) * written
    copies = 1 if run.packed else run.num_generations
    passes = 3 + run.has_reference + (1 - 1 / run.updates_per_rollout)  # the policy's, the reference's and the old
    work = passes * (copies * prompt + completions) + copies * tower * (passes if model.trainable_tower else 1)
    training = run.groups_per_update * work / rate
    if run.deepspeed and run.deepspeed.offloads_optimizer:
        training += model.trainable / run.ranks / OFFLOAD_RATE

    # Dedicated engines serve their machine's ranks. Decoding reads the weights once per step, the cache once per token.
    devices = run.vllm_tensor_parallel_size if run.use_vllm else 1
    served = run.ranks / supply.machines / supply.engines if run.use_vllm and not run.colocated else devices
    groups = run.groups_per_rollout * served
    waves = groups * (run.lengths.prompt + written) / max(1, memory.engine.cache_tokens)
    # The longest completion reaches the limit. Rollouts that run side by side share their steps.
    steps = run.lengths.completion * max(1 / supply.rollouts(run), waves * MEAN_COMPLETION)
    latency = max(VLLMGpu.of(run).weights / speed.bandwidth, 0 if run.use_vllm else PYTHON_PER_LAYER * model.text.depth)
    context = run.lengths.prompt + run.lengths.completion * MEAN_COMPLETION / 2
    per_token, state = model.cache_per_token(run.compute_bytes), model.state_per_sequence(run.compute_bytes)
    read = groups * written * (context * per_token + 2 * state)
    computed = groups * (tower + prompt + completions)
    generation = steps * latency + (read / speed.bandwidth + computed / rate) / devices
    sync = model.parameters * run.compute_bytes / SYNC_RATE if run.use_vllm else 0
    return StepTime(
        generation / run.updates_per_rollout, sync / run.updates_per_rollout, training, supply.overlaps(run)
    )


def step_count(run: Run, args: Any, rows: int | None) -> int | None:
    """None if it depends on a data set that is not known."""
    if args.max_steps > 0:
        return args.max_steps
    if rows is None:
        return None
    rollouts = max(1, rows // (run.groups_per_rollout * run.ranks))
    return ceil(args.num_train_epochs * rollouts * run.updates_per_rollout)


def model_bytes(run: Run) -> float:
    """Of the saved model, or of the adapter alone."""
    return run.model.adapter * run.trainable_bytes or run.model.parameters * run.weight_bytes


def checkpoint_bytes(run: Run, args: Any) -> float:
    if args.save_only_model:
        return model_bytes(run)
    # DeepSpeed's own files repeat the weights: all of them below stage 3, and the frozen ones at stage 3.
    repeated = 0 if run.deepspeed is None else model_bytes(run) if run.stage < 3 else 0
    if run.stage == 3 and not run.model.adapter:
        repeated = run.model.frozen * run.weight_bytes
    return model_bytes(run) + optimizer_state(run) + repeated


def checkpoint_count(args: Any, steps: int | None) -> int | None:
    """The most that are on disk at once. An old one is deleted only after the new one is whole."""
    if args.save_strategy == "no":
        return 0
    limit = args.save_total_limit + 1 if args.save_total_limit else None
    if steps is None:
        return limit
    interval = args.eval_steps if args.save_strategy == "best" else args.save_steps
    if args.save_strategy == "epoch" or not interval:
        saves = ceil(args.num_train_epochs)
    else:
        saves = ceil(steps / (interval if interval >= 1 else ceil(steps * interval)))
    return min(saves, limit or saves)


def disk_bytes(run: Run, args: Any, steps: int | None) -> float | None:
    """The checkpoints and the final model."""
    count = checkpoint_count(args, steps)
    return None if count is None else count * checkpoint_bytes(run, args) + model_bytes(run)
