"""The memory of generation: vLLM's share of a GPU, or the Transformers engine's cache."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from math import ceil

import torch
from transformers import PreTrainedConfig

from vlm_grpo.engines.hf.engine import MAX_ROWS
from vlm_grpo.engines.hf.memory import PREFILL_TOKENS
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.planning.model import ModelSize, model_from_config, size_of
from vlm_grpo.planning.run import GIB, Run, bytes_of, device_memory

VLLM_BATCH_TOKENS, VLLM_BATCH_ROWS = 16384, 1024  # its defaults on a large GPU; on a small one, a half and a quarter
LARGE_GPU = 70 * GIB
VLLM_PROCESS = 1.0 * GIB  # its CUDA context and graphs, which stay while it sleeps
SHARE = "gpu_memory_utilization"  # in vllm_engine_kwargs, where it wins over its flag
ROWS = "max_num_seqs"  # likewise, where it wins over the planned value
BLOCK_TOKENS = 16  # the tokens of a cache block are a multiple of this
LOGIT_COPIES = 4  # float32 tensors of rows × vocabulary in a sampler


@dataclass(frozen=True)
class EngineMemory:
    total: float  # bytes on one device, while it generates
    cache_tokens: int
    asleep: float = 0  # what it holds on a rank's device during an update
    shortfall: str | None = None  # why it cannot start
    rows: int = MAX_ROWS  # the most completions that the Transformers engine may decode at once


@dataclass(frozen=True)
class VLLMGpu:
    """One GPU of an engine. vLLM takes its share whatever it needs, and what its weights and work leave is cache."""

    model: ModelSize
    memory: float
    share: float
    devices: int  # of the engine
    value_bytes: int
    fp8: bool = False  # its linear layers have a byte for each weight

    @classmethod
    def of(cls, run: Run) -> "VLLMGpu":
        layout = run.device_memory, memory_share(run), run.args.vllm_tensor_parallel_size
        return cls(run.model, *layout, run.compute_bytes, fp8=bool(run.args.vllm_quantization))

    @property
    def weights(self) -> float:
        narrow = self.model.linear if self.fp8 else 0
        return (narrow + (self.model.parameters + self.model.adapter - narrow) * self.value_bytes) / self.devices

    @property
    def per_token(self) -> float:
        return self.model.cache_per_token(self.value_bytes) / min(self.devices, self.model.text.key_heads)

    @property
    def block(self) -> float:
        """A hybrid model's cache block: the states of as many layers as attend, or as many bytes of keys and values."""
        nets, keys = self.model.text.delta_nets, BLOCK_TOKENS * self.per_token
        if nets is None:
            return 0
        states = self.model.state_per_sequence(self.value_bytes) / nets.layers * self.model.attention_layers
        return ceil(states / self.devices / keys) * keys

    @property
    def state(self) -> float:
        """The blocks that hold one sequence's states."""
        return self.block * (ceil(self.model.text.depth / self.model.attention_layers) - 1)

    @property
    def default_rows(self) -> int:
        return VLLM_BATCH_ROWS // (4 if self.memory < LARGE_GPU else 1)

    def cache(self, rows: int) -> float:
        """In bytes, if up to `rows` sequences run at once."""
        text, tokens = self.model.text, VLLM_BATCH_TOKENS // (2 if self.memory < LARGE_GPU else 1)
        batch = tokens * (3 * text.inner / self.devices + 4 * text.width) * self.value_bytes
        work = max(batch, rows * self.model.vocabulary * 4 * LOGIT_COPIES)
        return self.share * self.memory - self.weights - VLLM_PROCESS - work

    def most_rows(self) -> int:
        """vLLM's default, or fewer if the cache cannot hold the states and one block of keys for as many."""
        if not (sequence := self.state + self.block):
            return self.default_rows
        return max(1, bisect_left(range(1, self.default_rows + 1), True, key=lambda n: n * sequence > self.cache(n)))


def max_num_seqs(config: PreTrainedConfig, settings: VLLMSettings, dtype: torch.dtype | str) -> int | None:
    """The limit on running sequences with which an engine starts. None if vLLM's own will do.

    With CUDA graphs, vLLM refuses a hybrid model if that limit is above the number of its cache blocks. A sequence
    takes several blocks, so the limit here holds back no sequence that has room, and allows for a far smaller cache.
    `dtype` is the policy's.
    """
    if not settings.on_gpu or "linear_attention" not in (getattr(config.get_text_config(), "layer_types", None) or ()):
        return None
    smallest = min(device_memory(torch.device("cuda", number)) for number in range(torch.cuda.device_count()))
    model = size_of(model_from_config(config, settings.trust_remote_code))
    share = settings.engine_kwargs.get(SHARE, settings.memory_share)
    value_bytes = bytes_of(dtype if settings.dtype == "auto" else settings.dtype, config)
    gpu = VLLMGpu(model, smallest, share, settings.tensor_parallel_size, value_bytes, bool(settings.quantization))
    return rows if (rows := gpu.most_rows()) < gpu.default_rows else None


def engine_memory(run: Run, room: float) -> EngineMemory:
    """`room` is what training leaves on a rank's device between updates."""
    if not run.args.use_vllm:  # it decodes as many groups at once as fit
        counts = range(2, MAX_ROWS // run.args.num_generations + 1) if run.packed else ()
        groups = 1 + bisect_left(counts, True, key=lambda count: _transformers(run, count).total > room)
        validated = 0 if run.args.eval_strategy == "no" else run.args.per_device_eval_batch_size
        busiest = _transformers(run, min(groups, max(run.groups_per_rollout, validated)))
        return replace(busiest, rows=groups * run.args.num_generations)
    if run.on_gpu:
        return _vllm(run)
    # On a CPU, vLLM's cache is 1 GiB, and it never sleeps.
    total, per_token = VLLMGpu.of(run).weights + GIB, run.model.cache_per_token(run.compute_bytes)
    return EngineMemory(total, int(GIB / max(1, per_token)), total if run.colocated else 0)


def memory_share(run: Run) -> float:
    share = run.engine_kwargs.get(SHARE, run.args.vllm_gpu_memory_utilization)
    return VLLMSettings(mode=run.args.vllm_mode, gpu_memory_utilization=share).memory_share


def longest_sequence(run: Run, as_flagged: bool = True) -> int:
    """vLLM starts only if its cache holds one sequence at the length limit, however short the data is."""
    prompt = run.args.max_prompt_length
    by_limits = prompt + run.lengths.completion if prompt else run.model.context
    return (as_flagged and run.args.vllm_max_model_length) or by_limits


def _vllm(run: Run) -> EngineMemory:
    gpu, longest, shortfall = VLLMGpu.of(run), longest_sequence(run), None
    rows = run.engine_kwargs.get(ROWS) or gpu.most_rows()
    total, cache = gpu.share * gpu.memory, gpu.cache(rows)
    cache_tokens = max(0, int(cache / (gpu.per_token + gpu.state / (run.lengths.prompt + run.lengths.completion))))
    # With prefix caching, a sequence has its states twice as it crosses from one block to the next.
    if (needed := total - cache + longest * gpu.per_token + gpu.block + 2 * gpu.state) > total:
        shortfall = (
            f"vLLM's share of {gpu.share:g} is {total / GIB:.1f} GiB. It needs {needed / GIB:.1f} GiB for its weights "
            f"({gpu.weights / GIB:.1f} GiB), its work and one sequence of {longest:,} tokens."
        )
    elif rows * gpu.block > cache and not run.engine_kwargs.get("enforce_eager"):
        shortfall = (
            f"vllm_engine_kwargs sets {ROWS}={rows}, and vLLM's cache has {cache // gpu.block:.0f} blocks for this "
            f"model's states, which is the most that it accepts. Take {ROWS} out."
        )
    asleep = (VLLM_PROCESS if run.args.vllm_enable_sleep_mode else total) if run.colocated else 0
    return EngineMemory(total, cache_tokens, asleep, shortfall)


def _transformers(run: Run, groups: int) -> EngineMemory:
    """The policy generates with its own weights, which ZeRO-3 first gathers whole."""
    model, text, group = run.model, run.model.text, run.args.num_generations
    prompts = groups if run.packed else group
    cache_tokens = prompts * run.lengths.prompt + groups * group * run.lengths.completion
    cache = cache_tokens * model.attention_layers * text.keys * (4 + run.compute_bytes)  # its keys are in float32
    cache += groups * group * model.state_per_sequence(run.compute_bytes)
    prefilled = min(prompts * run.lengths.prompt, max(PREFILL_TOKENS, run.lengths.prompt))
    prefill = prefilled * (3 * text.inner + 6 * text.width) * run.compute_bytes
    work = max(prefill, groups * group * model.vocabulary * 4 * LOGIT_COPIES)
    gathered = (model.parameters + model.adapter) * run.weight_bytes if run.gathers_weights else 0
    casts = model.trainable * run.compute_bytes if run.trainable_bytes > run.compute_bytes else 0
    return EngineMemory(cache + work + gathered + casts, cache_tokens)
