"""What a vLLM engine is built from, and the checks that need no model or machine."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from vlm_grpo.errors import ConfigError

# Arguments of vllm.LLM that the weight sync, the log-probs or the choice of devices rest on.
RESERVED_KWARGS = (
    "model",
    "tokenizer",
    "load_format",
    "dtype",
    "logprobs_mode",
    "max_model_len",
    "worker_extension_cls",
    "distributed_executor_backend",
    "enable_sleep_mode",
    "enable_lora",
    "enable_tower_connector_lora",
    "lora_target_modules",
    "max_lora_rank",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "return_sampling_mask",
)


@dataclass(frozen=True)
class VLLMSettings:
    mode: str = "dedicated"  # or "colocate"
    device: str | None = None  # "cpu", "3", "cuda:3" or "6,7"; None takes the first GPUs that no rank uses
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1  # dedicated engines on each machine
    gpu_memory_utilization: float | None = None  # None: 0.85 of a dedicated GPU, 0.3 of a shared one
    max_model_length: int = 0  # prompt and completion; 0 until the model says how many positions it has
    max_images: int = 8  # in one prompt, with any that tools add
    max_videos: int = 0
    several_turns: bool = False  # later requests continue earlier ones
    dtype: str = "auto"  # "auto" is the policy's
    quantization: str | None = None  # "fp8": of the base model, under an adapter that the engine applies itself
    max_num_seqs: int | None = None  # running at once; None is vLLM's default
    sleep: bool = False  # a colocated engine frees its memory between rollouts
    alone: bool = False  # no trainer holds a GPU, so a dedicated engine may take the first
    with_support: bool = False  # requests may ask for the tokens that top-k left
    runs_ahead: bool = False  # it takes requests and new weights at any time
    recompute_after_sync: bool = False  # running requests drop the cache that older weights computed
    float32_head: bool = False
    model_impl: str = "vllm"
    trust_remote_code: bool = False
    seed: int = 0
    timeout: float = 300.0  # seconds without progress before the engine counts as stalled
    max_restarts: int = 3  # in a row, with no rollout finished in between
    bucket_mb: float = 512
    log_dir: Path = Path(".")
    engine_kwargs: dict[str, Any] = field(default_factory=dict)  # for vllm.LLM

    @classmethod
    def of(cls, flags: Any, **others: Any) -> "VLLMSettings":
        """A setting follows the flag of its name with `vllm_` in front, if the command has one."""
        given: dict[str, Any] = {each.name: getattr(flags, f"vllm_{each.name}", None) for each in fields(cls)}
        if flags.max_prompt_length and not given["max_model_length"]:
            given["max_model_length"] = flags.max_prompt_length + flags.max_completion_length
        given = {name: value for name, value in given.items() if value is not None}
        return cls(**given, seed=flags.seed, trust_remote_code=flags.trust_remote_code, **others)

    @property
    def colocated(self) -> bool:
        return self.mode == "colocate"

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu" and torch.cuda.device_count() > 0

    @property
    def memory_share(self) -> float:
        return self.gpu_memory_utilization or (0.3 if self.colocated else 0.85)


def check_settings(settings: VLLMSettings) -> None:
    if settings.sleep and not settings.colocated:
        raise ConfigError(
            "vllm_enable_sleep_mode frees a GPU for the trainer, and a dedicated engine shares none. "
            "Drop the flag, or pass --vllm_mode colocate."
        )
    if settings.colocated and settings.data_parallel_size > 1:
        raise ConfigError(
            "vllm_data_parallel_size counts dedicated engines, and colocated ones already run on every rank's GPU. "
            "Drop the flag, or pass --vllm_mode dedicated."
        )
    if reserved := [name for name in RESERVED_KWARGS if name in settings.engine_kwargs]:
        raise ConfigError(f"vllm_engine_kwargs cannot set {', '.join(reserved)}, which the trainer sets. Take it out.")
    if speculative := [name for name in settings.engine_kwargs if name.startswith(("speculative_", "spec_"))]:
        raise ConfigError(
            f"vllm_engine_kwargs cannot set {speculative[0]}: with speculative decoding, vLLM cannot ban the image "
            "tokens, and can report wrong log-probs. Take it out."
        )
