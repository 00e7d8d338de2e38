"""All that decides what a run needs: the model's sizes, the lengths, the flags and the devices."""

from dataclasses import MISSING, dataclass, fields
from typing import Any

from vlm_grpo.errors import ConfigError
from vlm_grpo.families import shares_prompt
from vlm_grpo.planning.lengths import Lengths
from vlm_grpo.planning.model import ModelSize, empty_model, size_of
from vlm_grpo.tools.loading import OFF, listed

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
class Run:
    model: ModelSize
    lengths: Lengths
    ranks: int  # over all machines
    machines: int = 1
    device_memory: float  # bytes, for each rank
    on_gpu: bool
    deepspeed: Zero | None
    mixed_precision: bool  # bf16 or fp16
    loaded_bytes: int  # of a weight as it is loaded
    quantized_bits: int | None  # of the frozen linear layers
    packed: bool  # groups share their prompt
    checkpointed_share: float  # of the layers, which run again in the backward pass
    spared_layers: int = 0  # the language model's last layers, which do not run again after all
    activation_scale: float = 1.0  # a pass's memory as a rehearsal measured it, over the estimate
    has_reference: bool  # there is a KL term
    teacher: ModelSize | None
    copies: int  # of each micro-batch: the perception term adds a masked one
    validates: bool
    tool_images: bool  # tools may reply with images, which at worst fill the completions
    has_delta_kernel: bool  # flash-linear-attention runs the delta nets

    # The flags of these names.
    num_generations: int
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    steps_per_generation: int
    num_iterations: int
    max_tokens_per_micro_batch: int | str | None
    max_prompt_length: int | None
    optim: str
    per_device_eval_batch_size: int
    overlap_rollouts: bool
    max_staleness: int | None
    use_vllm: bool
    vllm_mode: str
    vllm_gpu_memory_utilization: float | None
    vllm_enable_sleep_mode: bool
    vllm_tensor_parallel_size: int
    vllm_data_parallel_size: int
    vllm_quantization: str | None
    vllm_model_impl: str
    vllm_max_model_length: int | None
    vllm_bucket_mb: float
    vllm_engine_kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: Any, policy: Any, **known: Any) -> "Run":
        """From a `VLMGRPOConfig` and a model, empty or loaded. `known` has the other fields, and overrides any."""
        model, loading = size_of(policy), args.model_init_kwargs or {}
        text, devices = model.text, args.vllm_tensor_parallel_size
        if args.use_vllm and not text.splits_over(devices):
            sizes = ", ".join(str(size) for size in range(1, text.heads + 1) if text.splits_over(size))
            raise ConfigError(
                f"vllm_tensor_parallel_size={devices} cannot work: vLLM cannot divide the model's {text.heads} heads "
                f"and {text.key_heads} key-value heads among {devices} GPUs. Use one of: {sizes}."
            )
        teacher = args.teacher_model_name_or_path or None
        every = (args.gradient_checkpointing_kwargs or {}).get("every_n_layers", 1)
        offered = [spec for spec in listed(args.tools) + listed(args.environment) if spec != OFF]
        derived = {
            "model": model.with_frozen_tower() if args.freeze_vision_tower else model,
            "lengths": Lengths.at_limits(args, model),
            "ranks": args.world_size,
            "mixed_precision": bool(args.bf16 or args.fp16),
            "loaded_bytes": min(policy.dtype.itemsize, bytes_of(loading.get("dtype"), policy.config)),
            "quantized_bits": bits_of(getattr(policy.config, "quantization_config", None)),
            "has_delta_kernel": known["on_gpu"],  # launch/install.sh brings it
            "packed": args.share_prompt and shares_prompt(policy.config),
            "checkpointed_share": 1 / abs(every) if args.gradient_checkpointing else 0.0,
            "has_reference": bool(args.beta or args.kl_reward_coef),
            "teacher": teacher and size_of(empty_model(teacher, trust_remote_code=args.trust_remote_code)),
            "copies": 2 if args.perception_coef else 1,
            "validates": args.eval_strategy != "no",
            "tool_images": bool(model.vision and args.max_tool_images and offered),
            "optim": args.optim.value,
            "vllm_engine_kwargs": args.vllm_engine_kwargs or {},
        } | known
        flags = {f.name: getattr(args, f.name) for f in fields(cls) if f.name not in derived and f.default is MISSING}
        return cls(**flags | derived)

    # ---- precision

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

    # ---- sharding

    @property
    def stage(self) -> int:
        return self.deepspeed.stage if self.deepspeed else 0

    @property
    def offloads_weights(self) -> bool:
        return bool(self.deepspeed and self.deepspeed.offloads_weights)

    @property
    def offloads_optimizer(self) -> bool:
        return bool(self.deepspeed and self.deepspeed.offloads_optimizer)

    @property
    def gathers_weights(self) -> bool:
        return self.shards(3) > 1 or self.offloads_weights

    def shards(self, stage: int) -> int:
        """Over how many ranks something is spread, if ZeRO shards it from that stage on."""
        return self.ranks if self.stage >= stage else 1

    # ---- one rank's batches

    @property
    def groups_per_update(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps // self.num_generations

    @property
    def groups_per_rollout(self) -> int:
        return self.per_device_train_batch_size * self.steps_per_generation // self.num_generations

    @property
    def updates_per_rollout(self) -> int:
        return self.steps_per_generation // self.gradient_accumulation_steps * self.num_iterations

    # ---- the engine

    @property
    def colocated(self) -> bool:
        return self.use_vllm and self.vllm_mode == "colocate"

    @property
    def engine_gpus(self) -> int:
        """On each machine, beside the ranks' own."""
        dedicated = self.use_vllm and not self.colocated
        return self.vllm_tensor_parallel_size * self.vllm_data_parallel_size if dedicated else 0

    @property
    def gpus(self) -> int:
        return self.ranks + self.engine_gpus * self.machines

    @property
    def why_merged(self) -> str | None:
        """Why every sync sends vLLM the whole model. None if it sends only the adapter."""
        has_kernels = self.vllm_model_impl == "vllm" and (self.compute_bytes == 2 or not self.on_gpu)
        return self.model.why_merged or (None if has_kernels else "vLLM's LoRA needs its own models, in 16 bits")

    @property
    def engine_fault(self) -> str | None:
        if self.vllm_quantization and not (self.use_vllm and self.on_gpu):
            return "vllm_quantization needs vLLM on a GPU. Add --use_vllm true, or drop it."
        if self.use_vllm and (self.quantized_bits or self.vllm_quantization) and self.why_merged:
            return (
                f"Quantised weights need a LoRA adapter that vLLM applies itself, but {self.why_merged}. Use plain "
                "LoRA, drop the quantisation, or pass --use_vllm false."
            )
        return None


def bytes_of(dtype: Any, config: Any) -> int:
    """The size of a weight that is loaded with this `dtype` setting. TRL's default is float32."""
    name = str(getattr(config, "dtype", None) if dtype == "auto" else dtype)
    return 2 if name.endswith("float16") else 4


def bits_of(quantization: Any) -> int | None:
    """Of a Transformers quantisation config, or of its dict."""
    if not quantization:
        return None
    values = quantization if isinstance(quantization, dict) else quantization.to_dict()
    return values.get("bits") or (8 if values.get("load_in_8bit") else 4)
