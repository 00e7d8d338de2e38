"""The memory of one rank's device, by part, and how `auto` fills it."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from vlm_grpo.planning.activations import BatchSize, activation_bytes, largest_batch, update_tokens
from vlm_grpo.planning.engine import EngineMemory, VLLMGpu, engine_memory
from vlm_grpo.planning.run import GIB, Run, Weights

CUDA_RESERVE = 2.0 * GIB  # what the driver holds back, the CUDA context and NCCL's buffers
FRAGMENTATION = 0.15  # of the tensors that come and go, lost in the allocator's cache
MARGIN = 0.05  # of the device; with less to spare, a run is tight
AUTO_MARGIN = 0.10  # what `auto` leaves to spare
BUDGET_STEP = 256
GPU_BUDGET = 16384  # a layer's operators then take 20 times as long as their launches, so more tokens gain little
CPU_BUDGET = 8192  # larger micro-batches are no faster on a CPU, whose memory other programs share


@dataclass(frozen=True)
class Memory:
    """In bytes. The parts count tensors, as `torch.cuda.max_memory_allocated` does, and `reserve` is all the rest."""

    weights: float
    gradients: float
    optimizer: float
    reference: float
    activations: float  # the most that a pass or the optimiser's step adds to those four
    engine: EngineMemory
    between_updates: float  # what stays of the first four during a rollout
    generating: float  # the peak on a rank's device during a rollout
    reserve: float
    device: float
    budget: int | None  # with `auto` made a number
    spared_layers: int  # from recomputation, by `auto`
    batch: BatchSize

    @property
    def resident(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.reference

    @property
    def training_peak(self) -> float:
        """Without the engine."""
        return self.resident + self.activations

    @property
    def peak(self) -> float:
        return max(self.training_peak + self.engine.asleep, self.generating)

    @property
    def spare(self) -> float:
        """The share of the device that stays free. It is negative if the run does not fit."""
        return 1 - (self.peak + self.reserve) / self.device

    @property
    def fits(self) -> bool:
        return self.spare >= 0 and self.engine.shortfall is None

    @property
    def fits_well(self) -> bool:
        return self.fits and self.spare >= MARGIN

    @property
    def verdict(self) -> str:
        need = f"{(self.peak + self.reserve) / GIB:.1f} of {self.device / GIB:.1f} GiB"
        if self.fits:
            return f"The run fits{'' if self.fits_well else ', but only just'}: it needs {need}."
        reasons = [f"It needs {need}." if self.spare < 0 else None, self.engine.shortfall]
        return " ".join(["The run does not fit.", *filter(None, reasons)])


def memory_of(run: Run) -> Memory:
    room = ((1 - AUTO_MARGIN) * run.device_memory - CUDA_RESERVE * run.on_gpu - _held(run)) / (1 + FRAGMENTATION)
    budget, engine = run.args.max_tokens_per_micro_batch, engine_memory(run, room)
    if not isinstance(budget, str):
        return _memory_with(run, engine, budget)

    def memory(budget: int, spared: int) -> Memory:
        return _memory_with(replace(run, spared_layers=spared), engine, budget)

    def need(memory: Memory) -> float:
        reserve = CUDA_RESERVE + FRAGMENTATION * memory.activations if run.on_gpu else 0
        return memory.training_peak + engine.asleep + reserve

    least = run.copies * (run.lengths.prompt + run.lengths.completion)  # a completion is never split
    if need(smallest := memory(least, 0)) > run.device_memory:
        return smallest
    # If even the least leaves no margin, a budget that takes no more memory than the least is still free.
    room = max((1 - AUTO_MARGIN) * run.device_memory, need(smallest))
    # Memory goes first to micro-batches that are large enough, then to sparing layers, then to larger micro-batches.
    most = update_tokens(run) if run.on_gpu else max(least, min(update_tokens(run), CPU_BUDGET))
    enough = most if run.zero.offloads_weights else min(most, max(GPU_BUDGET, most // run.groups_per_update))
    layers = range(1, run.model.text.depth + 1) if run.on_gpu and run.checkpointed_share == 1 else ()
    spared = bisect_left(layers, True, key=lambda count: need(memory(enough, count)) > room)
    budgets = sorted({least, enough, most, *range((least // BUDGET_STEP + 1) * BUDGET_STEP, most, BUDGET_STEP)})
    too_large = bisect_left(budgets, True, key=lambda budget: need(memory(budget, spared)) > room)
    return memory(budgets[too_large - 1], spared)


def _memory_with(run: Run, engine: EngineMemory, budget: int | None) -> Memory:
    (weights, reference), (gradients, optimizer) = _models(run), _training_state(run)
    batch = largest_batch(run, budget)
    activations = max(pass_bytes(run, batch) * run.activation_scale, _step(run))
    held = _held(run)
    sent = 2 * max(run.args.vllm_bucket_mb * 1e6, run.model.head * run.weight_bytes) if run.args.use_vllm else 0
    generating = held + sent + (engine.total if run.colocated or not run.args.use_vllm else 0)
    parts = weights, gradients, optimizer, reference, activations
    updating = sum(parts) + engine.asleep
    lost = FRAGMENTATION * activations, 0 if run.args.use_vllm else FRAGMENTATION * engine.total
    fragmentation = max(updating + lost[0], generating + lost[1]) - max(updating, generating)
    reserve = CUDA_RESERVE + fragmentation if run.on_gpu else 0
    return Memory(*parts, engine, held, generating, reserve, run.device_memory, budget, run.spared_layers, batch)


def pass_bytes(run: Run, batch: BatchSize) -> float:
    """A micro-batch's activations, with the weights that ZeRO-3 has gathered meanwhile."""
    model, zero = run.model, run.zero
    if not run.gathers_weights:
        return activation_bytes(run, batch)
    # The output layer and the last layers are kept for the backward pass, more are fetched ahead, and one is copied.
    kept = min(zero.reuse_distance + zero.prefetch, zero.most_live) + model.head + 2 * model.text.parameters
    return activation_bytes(run, batch) + min(kept, model.parameters + model.adapter) * run.weight_bytes


def _held(run: Run) -> float:
    """Between updates. Only ZeRO-3 keeps its gradients."""
    (weights, reference), (gradients, optimizer) = _models(run), _training_state(run)
    return weights + optimizer + reference + (gradients if run.zero.stage == 3 else 0)


def _models(run: Run) -> tuple[float, float]:
    """The policy, and the reference with the teacher. With LoRA, the reference is the policy without its adapter."""
    model = run.model
    if run.zero.offloads_weights:
        return 0, 0
    frozen: float = model.frozen * run.frozen_bytes
    if run.quantized_bits:  # with a scale for every 64 weights
        frozen -= min(model.frozen, model.linear) * (run.frozen_bytes - run.quantized_bits / 8 - 4 / 64)
    others = model.parameters * run.frozen_bytes if run.has_reference and not model.adapter else 0
    others += run.teacher.parameters * run.compute_bytes if run.teacher else 0
    return (frozen + model.trainable * run.trainable_bytes) / run.shards(3), others / run.shards(3) if others else 0


def _training_state(run: Run) -> tuple[float, float]:
    """The gradients, and the optimiser's state."""
    if run.zero.offloads_optimizer:
        return 0, 0
    copies = 2 if run.deepspeed is None and run.ranks > 1 else 1  # DDP reduces a copy
    return copies * run.model.trainable * run.trainable_bytes / run.shards(2), optimizer_state(run) / run.shards(1)


def optimizer_state(weights: Weights) -> float:
    """Over all ranks. DeepSpeed adds a float32 master copy of the weights."""
    name = weights.args.optim
    moment_bytes = 1 if "8bit" in name else 0.5 if "4bit" in name else 4
    counts = {"sgd": 0, "adafactor": 0, "lion": 1, "rmsprop": 1, "adagrad": 1, "ademamix": 3}
    moments = next((count for kind, count in counts.items() if kind in name), 2)
    return weights.model.trainable * (moments * moment_bytes + (4 if weights.deepspeed else 0))


def _step(run: Run) -> float:
    """What the optimiser's step adds. An optimiser that is not fused makes temporary copies of its moments."""
    model, zero, name = run.model, run.deepspeed, run.args.optim
    copies = 0 if "fused" in name or "adam" not in name or "bit" in name else 1 if run.on_gpu else 2
    if zero is None:  # on a CPU it takes one tensor at a time
        at_once = model.trainable if run.on_gpu else min(model.trainable, max(model.head, model.text.parameters / 3))
        return copies * at_once * run.trainable_bytes
    if zero.offloads_optimizer:
        return 0
    # DeepSpeed joins a group's gradients into one tensor, and then casts it to float32.
    group = min(model.trainable / run.shards(1), zero.sub_group if zero.stage == 3 else model.trainable)
    return group * (4 + max(4 * copies, run.weight_bytes if run.weight_bytes < 4 else 0))


def host_bytes(run: Run) -> float:
    """What all ranks together move off their GPUs: offloaded state, and the frozen base of a sleeping engine."""
    model, total = run.model, 0.0
    if run.zero.offloads_optimizer:
        total += optimizer_state(run) + model.trainable * (4 + run.weight_bytes)
    if run.zero.offloads_weights:
        total += model.parameters * run.weight_bytes * (2 if run.has_reference and not model.adapter else 1)
    if run.colocated and run.args.vllm_enable_sleep_mode and model.frozen:
        total += VLLMGpu.of(run).weights * run.ranks
    return total
