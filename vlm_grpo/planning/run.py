"""All that decides what a run needs: the model's sizes, the lengths, the flags and the devices."""

from copy import copy
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

import psutil
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from vlm_grpo.errors import ConfigError
from vlm_grpo.families import shares_prompt
from vlm_grpo.planning.lengths import Lengths
from vlm_grpo.planning.model import ModelSize, empty_model, size_of
from vlm_grpo.tools.loading import OFF, listed

if TYPE_CHECKING:  # `eval` sizes its engine from here, and needs no TRL
    from vlm_grpo.config.grpo import VLMGRPOConfig

GIB = 2**30


@dataclass(frozen=True)
class Zero:
    """The settings of a DeepSpeed config that change memory. Sizes count parameters."""

    stage: int
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    sub_group: float = 1e9
    most_live: float = 1e9
    reuse_distance: float = 1e9
    prefetch: float = 2.5e8
    half: bool = False  # the config turns on 16-bit weights, whatever the flags say

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Zero":
        zero = config.get("zero_optimization") or {}
        stage = int(zero.get("stage", 0))

        def offloads(what: str) -> bool:
            return (zero.get(what) or {}).get("device", "none") not in ("none", None)

        def size(name: str, default: float = 1e9) -> float:
            return default if zero.get(name, "auto") == "auto" else float(zero[name])

        return cls(
            stage=stage,
            offloads_optimizer=offloads("offload_optimizer"),
            offloads_weights=stage == 3 and offloads("offload_param"),
            sub_group=size("sub_group_size"),
            most_live=size("stage3_max_live_parameters"),
            reuse_distance=size("stage3_max_reuse_distance"),
            prefetch=size("stage3_prefetch_bucket_size", default=5e7),
            half=any((config.get(name) or {}).get("enabled") is True for name in ("bf16", "fp16")),
        )


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A model as `train` or `sft` holds it."""

    args: "VLMGRPOConfig"  # `sft`'s have the flags that matter here
    model: ModelSize
    deepspeed: Zero | None
    mixed_precision: bool  # bf16 or fp16
    loaded_bytes: int  # of a weight as it is loaded

    @staticmethod
    def of(args: "VLMGRPOConfig", policy: PreTrainedModel) -> "Weights":
        """The model may be empty or loaded."""
        model, dtype = size_of(policy), (args.model_init_kwargs or {}).get("dtype")
        return Weights(
            args=args,
            model=model.with_frozen_tower() if args.freeze_vision_tower else model,
            deepspeed=args.deepspeed_plugin and Zero.of(args.deepspeed_plugin.deepspeed_config),
            mixed_precision=bool(args.bf16 or args.fp16),
            loaded_bytes=min(policy.dtype.itemsize, bytes_of(dtype, policy.config)),
        )

    def with_flags(self, **flags: object) -> Self:
        """The config is not built again, which would set up devices. No other field follows the flags."""
        args = copy(self.args)
        args.__dict__.update(flags)
        return replace(self, args=args)

    @property
    def frozen_bytes(self) -> int:
        """DeepSpeed casts the weights. Without it, mixed precision casts only the inputs of each product."""
        if self.deepspeed is None:
            return self.loaded_bytes
        return 2 if self.mixed_precision or self.deepspeed.half else 4

    @property
    def trainable_bytes(self) -> int:
        """Without DeepSpeed, the trained weights are their own float32 masters."""
        return self.frozen_bytes if self.deepspeed else 4

    @property
    def weight_bytes(self) -> int:
        """Of the language model's own weights, and so of what passes from layer to layer."""
        return self.frozen_bytes if self.model.adapter else self.trainable_bytes

    @property
    def compute_bytes(self) -> int:
        return 2 if self.mixed_precision else self.frozen_bytes

    @property
    def zero(self) -> Zero:
        return self.deepspeed or Zero(stage=0)


@dataclass(frozen=True, kw_only=True)
class Run(Weights):
    lengths: Lengths
    ranks: int  # over all machines
    machines: int
    device_memory: float  # bytes, for each rank
    on_gpu: bool
    quantized_bits: int | None  # of the frozen linear layers
    packed: bool  # groups share their prompt
    spared_layers: int = 0  # the language model's last layers, which do not run again in the backward pass
    activation_scale: float = 1.0  # a pass's memory as a rehearsal measured it, over the estimate
    teacher: ModelSize | None
    tool_images: bool  # tools may reply with images, which at worst fill the completions
    has_delta_kernel: bool  # flash-linear-attention runs the delta nets

    @staticmethod
    def of(args: "VLMGRPOConfig", policy: PreTrainedModel, local_ranks: int = 1, **known: Any) -> "Run":
        """On this process's device, with prompts that are all images, up to the limit. `known` overrides any field."""
        weights, teacher = Weights.of(args, policy), args.teacher_model_name_or_path or None
        text, devices = weights.model.text, args.vllm_tensor_parallel_size
        if args.use_vllm and not text.splits_over(devices):
            sizes = ", ".join(str(size) for size in range(1, text.heads + 1) if text.splits_over(size))
            raise ConfigError(
                f"vllm_tensor_parallel_size={devices} cannot work: vLLM cannot divide the model's {text.heads} heads "
                f"and {text.key_heads} key-value heads among {devices} GPUs. Use one of: {sizes}."
            )
        offered = [spec for spec in listed(args.tools) + listed(args.environment) if spec != OFF]
        prompt = args.max_prompt_length or max(1, weights.model.context - args.max_completion_length)
        run = Run(
            **vars(weights),
            lengths=Lengths(prompt, prompt if weights.model.vision else 0, args.max_completion_length),
            ranks=args.world_size,
            machines=max(1, args.world_size // local_ranks),
            device_memory=device_memory(args.device, local_ranks),
            on_gpu=args.device.type == "cuda",
            quantized_bits=bits_of(getattr(policy.config, "quantization_config", None)),
            packed=args.share_prompt and shares_prompt(policy.config),
            teacher=size_of(empty_model(teacher, trust_remote_code=args.trust_remote_code)) if teacher else None,
            tool_images=bool(weights.model.vision and args.max_tool_images and offered),
            has_delta_kernel=args.device.type == "cuda" and find_spec("fla") is not None,
        )
        return replace(run, **known)

    @property
    def checkpointed_share(self) -> float:
        """Of the layers, which run again in the backward pass."""
        every = (self.args.gradient_checkpointing_kwargs or {}).get("every_n_layers", 1)
        return 1 / abs(every) if self.args.gradient_checkpointing else 0.0

    @property
    def has_reference(self) -> bool:
        return bool(self.args.beta or self.args.kl_reward_coef)

    @property
    def copies(self) -> int:
        """Of each micro-batch: the perception term adds a masked one."""
        return 2 if self.args.perception_coef else 1

    # ---- sharding

    @property
    def gathers_weights(self) -> bool:
        return self.shards(3) > 1 or self.zero.offloads_weights

    def shards(self, stage: int) -> int:
        """Over how many ranks something is spread, if ZeRO shards it from that stage on."""
        return self.ranks if self.zero.stage >= stage else 1

    # ---- one rank's batches

    @property
    def groups_per_update(self) -> int:
        args = self.args
        return args.per_device_train_batch_size * args.gradient_accumulation_steps // args.num_generations

    @property
    def groups_per_rollout(self) -> int:
        return self.groups_per_update * self.args.updates_per_rollout

    @property
    def updates_per_rollout(self) -> int:
        return self.args.updates_per_rollout * self.args.num_iterations

    # ---- the engine

    @property
    def engine_kwargs(self) -> dict[str, Any]:
        return self.args.vllm_engine_kwargs or {}  # type: ignore[return-value]  # the config has read any JSON

    @property
    def colocated(self) -> bool:
        return self.args.use_vllm and self.args.vllm_mode == "colocate"

    @property
    def engine_gpus(self) -> int:
        """On each machine, beside the ranks' own."""
        dedicated = self.args.use_vllm and not self.colocated
        return self.args.vllm_tensor_parallel_size * self.args.vllm_data_parallel_size if dedicated else 0

    @property
    def gpus(self) -> int:
        return self.ranks + self.engine_gpus * self.machines

    @property
    def why_merged(self) -> str | None:
        """Why every sync sends vLLM the whole model. None if it sends only the adapter."""
        has_kernels = self.args.vllm_model_impl == "vllm" and (self.compute_bytes == 2 or not self.on_gpu)
        return self.model.why_merged or (None if has_kernels else "vLLM's LoRA needs its own models, in 16 bits")

    @property
    def engine_fault(self) -> str | None:
        if self.args.vllm_quantization and not (self.args.use_vllm and self.on_gpu):
            return "vllm_quantization needs vLLM on a GPU. Add --use_vllm true, or drop it."
        if self.args.use_vllm and (self.quantized_bits or self.args.vllm_quantization) and self.why_merged:
            return (
                f"Quantised weights need a LoRA adapter that vLLM applies itself, but {self.why_merged}. Use plain "
                "LoRA, drop the quantisation, or pass --use_vllm false."
            )
        return None


def device_memory(device: torch.device, local_ranks: int = 1) -> float:
    """The total and not what is free, so that a resumed run chooses the same budget."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total / local_ranks


def bytes_of(dtype: torch.dtype | str | None, config: PreTrainedConfig) -> int:
    """The size of a weight that is loaded with this `dtype` setting. TRL's default is float32."""
    name = str(getattr(config, "dtype", None) if dtype == "auto" else dtype)
    return 2 if name.endswith("float16") else 4


def bits_of(quantization: Any) -> int | None:
    """Of a Transformers quantisation config, or of its dict."""
    if not quantization:
        return None
    values = quantization if isinstance(quantization, dict) else quantization.to_dict()
    return values.get("bits") or (8 if values.get("load_in_8bit") else 4)
