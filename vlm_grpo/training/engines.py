"""What a run's flags say about its engine and its sampling."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from transformers import PreTrainedModel, ProcessorMixin

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.data.media_counts import most_videos
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.build import build_engine, sized
from vlm_grpo.engines.driver import Driver
from vlm_grpo.engines.function import FunctionEngine
from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.devices import check_vllm
from vlm_grpo.engines.vllm.fleet import Fleet
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family, check_takes_video, load_family
from vlm_grpo.families.pretrained import load_config, load_processor
from vlm_grpo.planning.engine import max_num_seqs
from vlm_grpo.planning.model import empty_model
from vlm_grpo.records import Sampling
from vlm_grpo.tools import Toolbox

# Any other keyword of `from_pretrained` may change the config.
PLAIN_LOADING = {"dtype", "revision", "attn_implementation", "device_map", "trust_remote_code", "quantization_config"}


@dataclass
class EngineBuilder:
    args: VLMGRPOConfig
    ranks: Ranks
    toolbox: Toolbox
    datasets: Sequence[object]  # for training and validation
    rollout_func: Callable[[list[Any]], dict[str, Any]] | None
    _fleet: Fleet | None = None

    def prepare(
        self, model: str | PreTrainedModel, processor: ProcessorMixin | None, peft: PeftConfig | None, quantization: Any
    ) -> None:
        """Before any weights are loaded: refuse what cannot work, and let a dedicated engine compile meanwhile."""
        args, loading = self.args, self.args.model_init_kwargs or {}
        source = args.trust_remote_code, loading.get("revision")
        if args.use_vllm:
            check_vllm(vllm_settings(args), int(os.environ.get("LOCAL_WORLD_SIZE") or args.world_size))
        elif args.vllm_quantization:
            raise ConfigError("vllm_quantization has no effect without vLLM. Add --use_vllm true, or drop it.")
        if most_videos(*self.datasets):
            check_takes_video(load_config(model, *source) if isinstance(model, str) else model.config)
        if not (args.use_vllm and isinstance(model, str) and loading.keys() <= PLAIN_LOADING) or self.rollout_func:
            return
        with self.ranks.together():
            config, dtype = load_config(model, *source), loading.get("dtype") or "float32"
            dtype = getattr(torch, str((config.dtype or "float32") if dtype == "auto" else dtype).split(".")[-1])
            family = load_family(config, processor or load_processor(model, config, *source), **args.prompt_limits)
            settings, empty = self._settings(family, dtype), empty_model(model, peft, *source).to(dtype)
            blueprint = Blueprint.of(empty, family, settings, quantization or loading.get("quantization_config"))
        self._fleet = Fleet(settings, self.ranks)
        if not settings.colocated:  # it is replaced if the loaded model is not as expected
            self._fleet.launch(family, blueprint)

    def build(
        self,
        model: PreTrainedModel,
        family: Family,
        whole_model: Callable[[], AbstractContextManager],
        frozen_tower: bool,
        version: Callable[[], int],
    ) -> Driver:
        """`model` may have an adapter. Inside `whole_model()` a rank can call it alone."""
        if self.rollout_func is not None:
            return Driver(FunctionEngine(self.rollout_func), self.ranks.together)
        if self.args.use_vllm and self._fleet is None:
            self._fleet = Fleet(self._settings(family, model.dtype), self.ranks)
        return build_engine(
            *(model, family, self.toolbox, self._fleet),
            version=version,
            whole_model=whole_model,
            frozen_tower=frozen_tower,
            share_prompt=self.args.share_prompt,
        )

    def _settings(self, family: Family, dtype: torch.dtype) -> VLLMSettings:
        settings = sized(vllm_settings(self.args), family, self.toolbox, self.datasets)
        return replace(settings, max_num_seqs=max_num_seqs(family.config, settings, dtype))


def vllm_settings(args: VLMGRPOConfig) -> VLLMSettings:
    """All that the flags alone decide."""
    return VLLMSettings.of(
        args,
        dtype="bfloat16" if args.bf16 else "float16" if args.fp16 else "auto",
        sleep=args.vllm_enable_sleep_mode,
        runs_ahead=args.max_staleness is not None,
        with_support=args.samples_with_support,
        float32_head=args.cast_lm_head_to_fp32,
        log_dir=Path(args.output_dir),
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
