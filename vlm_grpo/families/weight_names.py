"""Where a vLLM engine must hold something other than the policy's tensor of the same name."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from vlm_grpo.families.base import Family
from vlm_grpo.families.smolvlm import SmolVLM

SMOLVLM_EMBEDDINGS = "model.vision_model.embeddings"
SIGLIP = "model.vision_tower."


@dataclass(frozen=True)
class EngineView:
    vision_config: dict[str, int] = field(default_factory=dict)  # changes to the tower's config
    rows: dict[str, Tensor] = field(default_factory=dict)  # by a table's name, the rows that the engine gets
    transposed: tuple[str, ...] = ()  # how the names end of the tensors whose last two axes it wants swapped
    renamed: tuple[str, str] = ("", "")  # how some names begin in the policy, and how in the engine
    unused: tuple[str, ...] = ()  # how the names begin of the tensors that no output depends on, and that it lacks

    def name(self, name: str) -> str:
        old, new = self.renamed
        return new + name.removeprefix(old) if name.startswith(old) else name

    def select(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = {name: value.mT if name.endswith(self.transposed) else value for name, value in tensors.items()}
        return {self.name(name): value[self.rows.get(name, ...)] for name, value in tensors.items()}

    def build_into(self, model: PreTrainedModel) -> None:
        """For a model that is about to be saved, so that stock vLLM needs no view."""
        if self.renamed[0]:  # as in the Hub's files. By default, a model is saved under the names that it came with
            model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
        for name, value in self.vision_config.items():
            setattr(model.config.vision_config, name, value)
        for name, rows in self.rows.items():
            table = model.get_parameter(name)
            table.data = table.data[rows]


def engine_view(family: Family, model: nn.Module, dtype: torch.dtype, model_impl: str = "vllm") -> EngineView:
    kind, own_code = family.config.model_type, model_impl != "transformers"
    if own_code and kind == "qwen3_vl_moe":  # vLLM reads its experts as the Hub's files have them
        return EngineView(transposed=(".experts.gate_up_proj", ".experts.down_proj"))
    if kind == "gemma4" and family.has_tower:  # vLLM reads an image's budget from here, and not from the processor
        return EngineView({"default_output_length": family.processor.image_processor.max_soft_tokens})
    if own_code and kind in ("gemma3", "llava_onevision"):
        return _siglip_view(family.config)
    return _smolvlm_view(family, model, dtype) if isinstance(family, SmolVLM) else EngineView()


def _siglip_view(config: PreTrainedConfig) -> EngineView:
    """vLLM nests the tower one level deeper, and builds it only as far as the layer whose output is used."""
    unused = ["head."]
    if (taps := getattr(config, "vision_feature_layer", None)) is not None:
        depth = config.vision_config.num_hidden_layers
        used = max(tap % (depth + 1) for tap in ([taps] if isinstance(taps, int) else taps))
        unused += ["post_layernorm.", *(f"encoder.layers.{layer}." for layer in range(used, depth))]
    return EngineView(renamed=(SIGLIP, f"{SIGLIP}vision_model."), unused=tuple(SIGLIP + name for name in unused))


def _smolvlm_view(family: SmolVLM, model: nn.Module, dtype: torch.dtype) -> EngineView:
    """vLLM takes SmolVLM's tiles at the tower's own size only, and `max_pixels` can make them smaller.

    The engine then gets a tower of that size, with just the position embeddings that the policy gives such a tile.
    """
    config, tile = family.config.vision_config, family.processor.image_processor.max_image_size["longest_edge"]
    if tile == config.image_size:
        return EngineView()
    rows = _position_rows(type(model.get_submodule(SMOLVLM_EMBEDDINGS)), config, tile, dtype)
    return EngineView({"image_size": tile}, {f"{SMOLVLM_EMBEDDINGS}.position_embedding.weight": rows})


@torch.no_grad()
def _position_rows(embeddings_class: type, config: PreTrainedConfig, tile: int, dtype: torch.dtype) -> Tensor:
    """Watch a spare copy of the policy's layer choose them: the choice depends on how it rounds in `dtype`."""
    with torch.random.fork_rng(devices=[]):  # a restart must not move the run's random state
        embeddings = embeddings_class(config).to(dtype)
    chosen: list[Tensor] = []
    embeddings.position_embedding.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[0][0]))
    side = tile // config.patch_size
    embeddings(
        torch.zeros(1, config.num_channels, tile, tile, dtype=dtype), torch.ones(1, side, side, dtype=torch.bool)
    )
    return chosen[0]
