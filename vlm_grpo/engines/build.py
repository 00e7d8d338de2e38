"""From a model and the flags to its engine, for training and for evaluation alike."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol

from peft import PeftModel
from torch import nn

from vlm_grpo.data.media_counts import most_images, most_videos
from vlm_grpo.engines.base import Engine
from vlm_grpo.engines.driver import Driver
from vlm_grpo.engines.hf.engine import TransformersEngine
from vlm_grpo.engines.vllm.engine import VLLMEngine
from vlm_grpo.engines.vllm.fleet import Fleet
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.families import Family


class Tools(Protocol):
    """What an engine needs of a `Toolbox`, which is false if it is empty."""

    @property
    def max_images(self) -> int: ...

    def wrap(self, engine: Engine) -> Engine: ...


def sized(settings: VLLMSettings, family: Family, tools: Tools, datasets: Sequence[object]) -> VLLMSettings:
    """With room for these rows and for what the tools add to them."""
    family.check_vllm_images(most_images(*datasets, unknown=1), tools.max_images)
    return replace(
        settings,
        max_model_length=settings.max_model_length or family.config.get_text_config().max_position_embeddings,
        max_images=most_images(*datasets) + tools.max_images,
        max_videos=most_videos(*datasets),
        several_turns=bool(tools),
    )


def build_engine(
    model: nn.Module,
    family: Family,
    tools: Tools,
    fleet: Fleet | None = None,
    *,
    version: Callable[[], int] = int,
    whole_model: Callable[[], AbstractContextManager] = nullcontext,
    frozen_tower: bool = False,
    share_prompt: bool = True,
) -> Driver:
    """vLLM on `fleet`, or with none the model itself, which a rank can call alone inside `whole_model()`."""
    if fleet:
        return Driver(VLLMEngine(fleet, family, model, version), wrap=tools.wrap)
    policy = model.get_base_model() if isinstance(model, PeftModel) else model
    engine = TransformersEngine(policy, family, frozen_tower=frozen_tower, share_prompt=share_prompt)
    return Driver(engine, whole_model, tools.wrap)
