"""What a run's flags say about its engine and its sampling."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.data.media_counts import most_images, most_videos
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.base import LocalLockstep, Lockstep
from vlm_grpo.engines.function import FunctionEngine
from vlm_grpo.engines.hf.engine import TransformersEngine
from vlm_grpo.engines.vllm.fleet import Fleet
from vlm_grpo.engines.vllm.flow import VLLMFlow
from vlm_grpo.engines.vllm.launch import Blueprint
from vlm_grpo.engines.vllm.lockstep import VLLMLockstep
from vlm_grpo.engines.vllm.settings import DTYPES, VLLMSettings, check_vllm
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family, check_takes_video, family_from_pretrained, load_family
from vlm_grpo.records import Sampling
from vlm_grpo.tools import Toolbox


@dataclass(frozen=True)
class Needs:
    """What a run's rows and tools ask of its engine."""

    images: int  # the most in a row that could be counted
    videos: int = 0
    tool_images: int = 0  # the most that tools add
    several_turns: bool = False
    spare_images: int = 0  # further room, for rows that could not be counted


@dataclass
class EngineBuilder:
    args: VLMGRPOConfig
    ranks: Ranks
    toolbox: Toolbox
    datasets: Sequence[Any]  # for training and validation
    rollout_func: Callable[[list[Any]], dict[str, Any]] | None

    def prepare(self, model: Any, processor: Any, peft_config: Any, quantization_config: Any) -> None:
        """With what the trainer was given, before it loads any weights."""
        args = self.args
        if args.use_vllm:
            if quantization_config is not None:
                raise ConfigError("Quantised weights cannot be sent to vLLM. Drop the quantisation, or use_vllm.")
            check_vllm(vllm_settings(args), int(os.environ.get("LOCAL_WORLD_SIZE") or args.world_size))
        self._needs = needs_of(model, args, self.toolbox, *self.datasets)
        early = isinstance(model, str) and self.rollout_func is None
        self._fleet = launch_early(model, processor, args, self._needs, self.ranks) if early else None

    def build(
        self,
        model: Any,
        family: Family,
        whole_model: Callable[[], AbstractContextManager],
        frozen_tower: bool,
        version: Callable[[], int],
    ) -> Lockstep:
        """`model` may have an adapter. Inside `whole_model()` a rank can call it alone."""
        args = self.args
        if self.rollout_func is not None:
            return LocalLockstep(FunctionEngine(self.rollout_func), self.ranks.together)
        wrap = self.toolbox.wrap if self.toolbox else None
        if args.use_vllm:
            settings = sized_vllm_settings(args, family, self._needs)
            driver = VLLMLockstep if args.max_staleness is None and not wrap else partial(VLLMFlow, wrap=wrap)
            return driver(settings, family, model, self.ranks, version, self._fleet)
        policy = model.get_base_model() if hasattr(model, "peft_config") else model
        engine = TransformersEngine(policy, family, frozen_tower=frozen_tower, share_prompt=args.share_prompt)
        return LocalLockstep(engine, whole_model, wrap)


def needs_of(model: Any, args: VLMGRPOConfig, toolbox: Toolbox, *datasets: Any) -> Needs:
    """Refuses videos that the model cannot take, before a `model` that is a name is loaded."""
    if videos := most_videos(*datasets):
        is_name = isinstance(model, str)
        check_takes_video(AutoConfig.from_pretrained(model, **_source(args)) if is_name else model.config)
    images = most_images(*datasets, unknown=1)
    spare = most_images(*datasets) - images
    return Needs(images, videos, toolbox.max_images, several_turns=bool(toolbox), spare_images=spare)


def vllm_settings(args: VLMGRPOConfig) -> VLLMSettings:
    """All that the flags alone decide."""
    return VLLMSettings(
        mode=args.vllm_mode,
        device=args.vllm_device,
        tensor_parallel_size=args.vllm_tensor_parallel_size,
        data_parallel_size=args.vllm_data_parallel_size,
        recompute_after_sync=args.vllm_recompute_after_sync,
        gpu_memory_utilization=args.vllm_gpu_memory_utilization,
        dtype="bfloat16" if args.bf16 else "float16" if args.fp16 else "auto",
        sleep=args.vllm_enable_sleep_mode,
        with_support=args.samples_with_support,
        float32_head=args.cast_lm_head_to_fp32,
        model_impl=args.vllm_model_impl,
        trust_remote_code=args.trust_remote_code,
        seed=args.seed,
        timeout=args.vllm_timeout,
        max_restarts=args.vllm_max_restarts,
        bucket_mb=args.vllm_bucket_mb,
        log_dir=Path(args.output_dir),
        engine_kwargs=args.vllm_engine_kwargs or {},  # type: ignore[arg-type]
    )


def training_sampling(args: VLMGRPOConfig, family: Family, eos_token_ids: Sequence[int]) -> Sampling:
    extra = args.generation_kwargs or {}
    stops = extra.get("stop_token_ids", extra.get("eos_token_id", eos_token_ids))
    return Sampling(
        n=args.num_generations,
        max_tokens=args.max_completion_length,
        stop_ids=(stops,) if isinstance(stops, int) else tuple(stops or ()),
        banned_ids=tuple(dict.fromkeys([*family.banned_ids, *extra.get("suppress_tokens", ())])),
        temperature=args.temperature,
        top_p=args.top_p,
        top_k=args.top_k,
        min_p=args.min_p or 0.0,
        repetition_penalty=args.repetition_penalty,
        with_support=args.samples_with_support,
    )


def sized_vllm_settings(args: VLMGRPOConfig, family: Family, needs: Needs) -> VLLMSettings:
    family.check_vllm_images(needs.images, needs.tool_images)
    context = family.config.get_text_config().max_position_embeddings
    if args.max_prompt_length is not None:
        context = args.max_prompt_length + args.max_completion_length
    return replace(
        vllm_settings(args),
        max_model_length=args.vllm_max_model_length or context,
        max_images=needs.images + needs.tool_images + needs.spare_images,
        max_videos=needs.videos,
        several_turns=needs.several_turns,
    )


def launch_early(name: str, processor: Any, args: VLMGRPOConfig, needs: Needs, ranks: Ranks) -> Fleet | None:
    """Let a dedicated engine compile while the ranks load. It is replaced if the loaded model is not as expected."""
    if not args.use_vllm or args.vllm_mode != "dedicated":
        return None
    loading = args.model_init_kwargs or {}
    if loading.keys() - {"dtype", "revision", "attn_implementation", "device_map", "trust_remote_code"}:
        return None  # any other keyword may change the config
    source = _source(args)
    with ranks.together():
        if processor is None:
            family = family_from_pretrained(name, **source, **args.prompt_limits)
        else:
            family = load_family(AutoConfig.from_pretrained(name, **source), processor, **args.prompt_limits)
    settings, config = sized_vllm_settings(args, family, needs), family.config
    dtype = loading.get("dtype", "float32") if settings.dtype == "auto" else settings.dtype
    dtype = str(config.dtype if dtype == "auto" else dtype).removeprefix("torch.")
    if not config.architectures or dtype not in DTYPES:
        return None
    fleet = Fleet(settings, ranks)
    fleet.launch(family, Blueprint(config.architectures[0], getattr(config, "tie_word_embeddings", False), dtype))
    return fleet


def _source(args: VLMGRPOConfig) -> dict[str, Any]:
    return {"revision": (args.model_init_kwargs or {}).get("revision"), "trust_remote_code": args.trust_remote_code}
