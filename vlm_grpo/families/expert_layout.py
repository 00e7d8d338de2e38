"""Qwen3-VL-MoE's files have their experts transposed, and vLLM reads no other layout.

Transformers guesses from a parameter's shape whether to transpose. Under ZeRO-3 that shape is empty, so it fails to
load its own files, and without ZeRO-3 it saves files that vLLM cannot load.
"""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter

EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


class _Experts(Transpose):
    """Loads either layout, and saves the Hub's."""

    def __init__(self, saving: bool = False) -> None:
        super().__init__(1, 2, check_dims=True)
        self.saving = saving

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **kwargs: Any
    ) -> dict[str, Tensor]:
        (tensor,) = input_dict.values()
        tensor = tensor[0] if isinstance(tensor, list) else tensor
        if tensor.shape[1] == tensor.shape[2]:  # the shape says nothing; no published model has such experts
            return super().convert(input_dict, source_patterns, target_patterns, **kwargs)
        weight = kwargs["model"].get_parameter(kwargs["full_layer_name"])
        as_it_is = not self.saving and tensor.shape == getattr(weight, "ds_shape", weight.shape)
        name = self.get_target_pattern(input_dict, source_patterns, target_patterns)
        return {name: tensor if as_it_is else tensor.mT.contiguous()}

    @property
    def reverse_op(self) -> "_Experts":
        return _Experts(not self.saving)


def keep_hub_layout(config: PreTrainedConfig) -> None:
    """For the models that this process loads from now on."""
    if config.model_type == "qwen3_vl_moe":
        converters = [WeightConverter(name, name, operations=[_Experts()]) for name in EXPERTS]
        register_checkpoint_conversion_mapping("qwen3_vl_moe", converters, overwrite=True)
