"""How long a step takes."""

from dataclasses import dataclass
from math import ceil

from vlm_grpo.planning.engine import VLLMGpu
from vlm_grpo.planning.memory import Memory
from vlm_grpo.planning.model import ModelSize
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
HOST_RATE = 25e9  # bytes per second, between a GPU and the host
LINK_RATE = 300e9  # bytes per second, between GPUs
LINK_PER_LAYER = 30e-6  # seconds for each token that an engine decodes on several GPUs
RECOMPUTATION = 0.19  # of the time of a pass with gradients
PYTHON_PER_LAYER = 1e-3  # seconds for each token that the Transformers engine decodes
MEAN_COMPLETION = 0.5  # of the limit


@dataclass(frozen=True)
class StepTime:
    """Seconds per update. A rollout's time is shared among its updates."""

    generation: float
    sync: float
    training: float
    total: float  # less than their sum if generation and training overlap


def step_time(run: Run, memory: Memory) -> StepTime:
    speed, model, args = GPU if run.on_gpu else CPU, run.model, run.args
    rate = speed.operations / (FLOAT32_SLOWDOWN if run.on_gpu and run.compute_bytes == 4 else 1)
    written = args.num_generations * run.lengths.completion * MEAN_COMPLETION
    tower, prompt, completions = _forward(model, run, written)
    copies = 1 if run.packed else args.num_generations
    recomputed = run.checkpointed_share - memory.spared_layers / model.text.depth
    passes = 3 * run.copies * (1 - RECOMPUTATION * (1 - recomputed))  # the policy's
    passes += run.has_reference + (1 - 1 / run.updates_per_rollout)  # the reference's and the old
    work = passes * (copies * prompt + completions) + copies * tower * (passes if model.trainable_tower else 1)
    if run.teacher:
        its_tower, its_prompt, its_completions = _forward(run.teacher, run, written)
        work += its_tower + copies * its_prompt + its_completions
    training = run.groups_per_update * work / rate
    if run.gathers_weights:  # for each pass of each micro-batch
        batches = ceil(run.groups_per_update * (copies * run.lengths.prompt + written) / memory.batch.tokens)
        link = min(LINK_RATE, HOST_RATE * run.ranks) if run.zero.offloads_weights else LINK_RATE
        training += batches * passes * model.parameters * run.weight_bytes / link
    if run.zero.offloads_optimizer:
        training += model.trainable / run.ranks / OFFLOAD_RATE

    # Dedicated engines serve their machine's ranks. Decoding reads the weights once per step, the cache once per token.
    devices = args.vllm_tensor_parallel_size if args.use_vllm else 1
    served = run.ranks / run.machines / args.vllm_data_parallel_size if run.engine_gpus else devices
    groups = run.groups_per_rollout * served
    waves = groups * (run.lengths.prompt + written) / max(1, memory.engine.cache_tokens)
    # The longest completion reaches the limit. Rollouts that run side by side share their steps.
    rollouts = 1 if args.max_staleness is None else max(1, (args.max_staleness + 1) // run.updates_per_rollout)
    steps = run.lengths.completion * max(1 / rollouts, waves * MEAN_COMPLETION)
    weights = VLLMGpu.of(run).weights if args.use_vllm else model.parameters * run.compute_bytes
    latency = max(weights / speed.bandwidth, 0 if args.use_vllm else PYTHON_PER_LAYER * model.text.depth)
    latency += LINK_PER_LAYER * model.text.depth * (devices > 1)
    context = run.lengths.prompt + run.lengths.completion * MEAN_COMPLETION / 2
    per_token = model.cache_per_token(run.compute_bytes) * max(1, devices / model.text.key_heads)  # heads may repeat
    state = model.state_per_sequence(run.compute_bytes)
    read = groups * written * (context * per_token + 2 * state)
    computed = groups * (tower + prompt + completions)
    generation = steps * latency + (read / speed.bandwidth + computed / rate) / devices
    if devices > 1:  # each layer sums its outputs over the GPUs twice
        summed = groups * (run.lengths.prompt + written) * 2 * model.text.depth * model.text.width * run.compute_bytes
        generation += 2 * summed / LINK_RATE
    sent = model.parameters if run.why_merged else model.adapter
    sync = sent * run.compute_bytes / SYNC_RATE if args.use_vllm else 0
    if run.colocated and args.vllm_enable_sleep_mode and model.frozen:  # its weights sleep on the host
        sync += 2 * weights / HOST_RATE
    overlapped = args.overlap_rollouts if args.max_staleness is None else rollouts > 1
    generation, sync = generation / run.updates_per_rollout, sync / run.updates_per_rollout
    busy = max(generation, training) if overlapped else generation + training
    return StepTime(generation, sync, training, sync + busy)


def _forward(model: ModelSize, run: Run, written: float) -> tuple[float, float, float]:
    """One group's multiplications and additions: in the vision encoder, for the prompt, and for the completions."""
    text = (model.text.parameters - model.text.idle) * model.text.depth
    tower = 2 * model.tower * run.lengths.images * model.patches_per_token
    return tower, 2 * text * run.lengths.prompt, 2 * (text + model.head) * written


def rows_per_second(run: Run, memory: Memory) -> float:
    return run.ranks * run.groups_per_update / step_time(run, memory).total
