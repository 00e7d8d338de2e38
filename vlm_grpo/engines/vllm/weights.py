"""The policy's weights as an engine needs them: under plain names, whole, in floats, a bucket at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight, get_bnb_param_type
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from vlm_grpo.families.adapters import active_layers


@dataclass(frozen=True, eq=False)
class Weight:
    """One tensor of the plain model, or of an adapter that the engine applies itself."""

    name: str
    tensor: Tensor  # under ZeRO-3, empty until it is gathered
    adapted: nn.Module | None = None  # the PEFT layer that is merged into it
    quantised: nn.Linear | None = None  # the bitsandbytes layer that holds it
    scale: float = 1.0

    @property
    def sources(self) -> list[Tensor]:
        """The tensors that its value is computed from."""
        return [self.tensor] if self.adapted is None else list(self.adapted.parameters())

    @property
    def numel(self) -> int:
        if self.quantised is not None:
            return self.quantised.in_features * self.quantised.out_features
        return getattr(self.tensor, "ds_numel", self.tensor.numel())


class PolicyWeights:
    """A view of a model's weights. Every rank builds the same one, and gathers the same buckets in the same order."""

    def __init__(self, model: nn.Module, merged: bool = True) -> None:
        """An adapter that is not `merged` is listed after the base model, with its scaling folded into B."""
        self.model = model = model.get_base_model() if isinstance(model, PeftModel) else model
        # A user's subclass means nothing to vLLM.
        self.architecture = next(kind.__name__ for kind in type(model).__mro__ if "transformers" in kind.__module__)
        weights = list(_walk(model, "", merged))
        embedding = _unwrapped(model.get_input_embeddings())  # type: ignore[operator]
        repeats = [weight for weight in weights if weight.adapted is None and weight.tensor is embedding.weight][1:]
        self.tied = bool(repeats)  # whether the head is the embedding, which is then listed once
        self.weights = [weight for weight in weights if weight not in repeats]
        for name, (layer, adapter) in {} if merged else active_layers(model).items():
            self.weights.append(Weight(f"{name}.lora_A.weight", layer.lora_A[adapter].weight))
            self.weights.append(
                Weight(f"{name}.lora_B.weight", layer.lora_B[adapter].weight, scale=layer.scaling[adapter])
            )

    @property
    def dtype(self) -> torch.dtype:
        sizes: Counter[torch.dtype] = Counter()
        for weight in self.weights:
            sizes[weight.tensor.dtype] += 0 if weight.quantised else weight.numel
        return sizes.most_common(1)[0][0]

    @property
    def device(self) -> torch.device:
        return self.weights[0].tensor.device

    def trained(self) -> set[str]:
        """The names whose values an update can change."""
        return {weight.name for weight in self.weights if any(source.requires_grad for source in weight.sources)}

    def buckets(self, names: set[str], max_numel: float) -> list[list[Weight]]:
        """The named weights, in runs of at most `max_numel` elements. A larger tensor travels alone."""
        buckets: list[list[Weight]] = []
        room = 0.0
        for weight in (weight for weight in self.weights if weight.name in names):
            if not buckets or weight.numel > room:
                buckets.append([])
                room = max_numel
            buckets[-1].append(weight)
            room -= weight.numel
        return buckets


def gathered(weights: Iterable[Weight]) -> AbstractContextManager:
    """Within this block, which every rank enters, the weights are whole."""
    partitioned = [source for weight in weights for source in weight.sources if hasattr(source, "ds_id")]
    if not partitioned:
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(partitioned)


@torch.no_grad()
def values(weights: Iterable[Weight]) -> dict[str, Tensor]:
    """What the plain model would hold, for gathered weights. Not to be kept: some are views of the parameters."""
    found, merged = {}, {}
    for weight in weights:
        value = weight.tensor.data if weight.quantised is None else dequantize_module_weight(weight.quantised)
        if weight.adapted is not None:
            if weight.adapted not in merged:
                merged[weight.adapted] = _merged(weight.adapted)
            value = merged[weight.adapted].get(id(weight.tensor), value)
        found[weight.name] = value if weight.scale == 1 else value.float() * weight.scale
    return found


def _merged(layer: BaseTunerLayer) -> dict[int, Tensor]:
    """PEFT's own merge, so any of its variants is right, but on copies: merging and unmerging would round the base."""
    originals = {parameter: parameter.data for parameter in layer.get_base_layer().parameters()}
    try:
        for parameter in originals:
            parameter.data = parameter.data.clone()
        for tuner in layer.modules():
            if isinstance(tuner, BaseTunerLayer) and not tuner.merged and not tuner.disable_adapters:
                try:
                    tuner.merge()
                finally:
                    tuner.merged_adapters.clear()
        return {id(parameter): parameter.data for parameter in originals}
    finally:
        for parameter, original in originals.items():
            parameter.data = original


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module that a PEFT wrapper runs in place of the original."""
    if isinstance(module, ModulesToSaveWrapper):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        return module.modules_to_save[active[0]] if active and not module.disable_adapters else module.original_module
    return module.token_adapter if isinstance(module, TrainableTokensWrapper) else module


def _walk(module: nn.Module, prefix: str, merged: bool, adapted: nn.Module | None = None) -> Iterator[Weight]:
    module = _unwrapped(module)
    if isinstance(module, BaseTunerLayer):
        adapted, module = module if merged else None, module.get_base_layer()
    for name, parameter in module.named_parameters(recurse=False):
        is_quantised = isinstance(module, nn.Linear) and get_bnb_param_type(parameter)
        yield Weight(prefix + name, parameter, adapted, module if is_quantised else None)  # type: ignore[arg-type]
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield Weight(prefix + name, buffer)
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.", merged, adapted)
