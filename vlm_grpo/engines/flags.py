"""The flags about vLLM. Some are TRL's, declared again with our defaults and rules."""

from dataclasses import dataclass

from vlm_grpo.flags import HARMLESS, POSITIVE, SHARE, at_least, flag, one_of


@dataclass
class EngineFlags:
    """Those that `train` and `eval` share."""

    use_vllm: bool = flag(False, "Generate with vLLM, which is much faster on a GPU.")
    vllm_gpu_memory_utilization: float | None = flag(
        None, "The engine's share of a GPU: 0.85, or 0.3 if colocated.", SHARE, HARMLESS
    )
    vllm_tensor_parallel_size: int = flag(1, "GPUs for each engine.", at_least(1), HARMLESS)
    vllm_model_impl: str = flag("vllm", "Whose model code vLLM runs: vllm or transformers.")
    vllm_quantization: str | None = flag(
        None, "With LoRA, fp8 halves the memory of the engine's base model.", one_of("fp8")
    )
    vllm_engine_kwargs: dict | str | None = flag(None, "Further arguments of vllm.LLM, as JSON.")


@dataclass
class TrainingEngineFlags(EngineFlags):
    vllm_mode: str = flag(
        "dedicated",
        "`dedicated` gives vLLM a GPU of its own. `colocate` shares the training GPUs.",
        one_of("dedicated", "colocate"),
        HARMLESS,
    )
    vllm_device: str | None = flag(
        None, "The engine's GPUs, as `7` or `6,7`, or `cpu` (default: the first unused).", on_resume=HARMLESS
    )
    vllm_data_parallel_size: int = flag(
        1, "Dedicated engines on each machine. Each takes whole groups.", at_least(1), HARMLESS
    )
    vllm_recompute_after_sync: bool = flag(
        False, "With max_staleness, running completions recompute their cache after each update.", on_resume=HARMLESS
    )
    vllm_timeout: float = flag(
        300.0, "Seconds without progress after which the engine is restarted.", POSITIVE, HARMLESS
    )
    vllm_max_restarts: int = flag(3, "Restarts in a row before the run stops.", at_least(0), HARMLESS)
    vllm_bucket_mb: float = flag(512.0, "Megabytes of weights gathered and sent at a time.", POSITIVE, HARMLESS)
