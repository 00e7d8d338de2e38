"""Which layers a LoRA adapter goes on."""

import re
from dataclasses import replace

from peft import LoraConfig, PeftConfig
from torch import nn
from transformers import PreTrainedModel

ALL = "all-linear"


def with_targets(config: PeftConfig, model: PreTrainedModel) -> PeftConfig:
    """A PEFT config whose targets work for `model`, which may be on the meta device.

    With none given, they are all linear layers of the language model. Those, and `all-linear`, include the experts,
    which are no `nn.Linear`.
    """
    if not isinstance(config, LoraConfig):
        return config
    names, targets = {module: name for name, module in model.named_modules()}, config.target_modules
    if targets is None and not config.target_parameters:
        linear = (names[module] for module in model.get_decoder().modules() if isinstance(module, nn.Linear))
        # A pattern, since the vision encoder has layers of the same names.
        config = replace(config, target_modules="|".join(sorted(set(map(_in_any_layer, linear)))))
    elif targets in (ALL, {ALL}):
        config = replace(config, target_modules=ALL)
    elif isinstance(targets, set):
        return replace(config, target_modules=_unwrapped(targets, names))
    else:
        return config
    experts = {".".join(name.split(".")[-2:]) for name, _ in model.named_parameters() if ".experts." in name}
    stacked = sorted(name for name in experts if name.startswith("experts.") and not name.endswith("bias"))
    return replace(config, target_parameters=config.target_parameters or stacked or None)


def _unwrapped(targets: set[str], names: dict[nn.Module, str]) -> set[str] | str:
    """Gemma 4's encoders wrap each linear layer, and PEFT refuses a wrapper. The name then means the layer inside."""
    matched = {module: name for module, name in names.items() if any(f".{name}".endswith(f".{t}") for t in targets)}
    inner = {module: getattr(module, "linear", module) for module in matched}
    if all(layer is module for module, layer in inner.items()):
        return targets
    return "|".join(sorted({_in_any_layer(names[layer]) for layer in inner.values()}))


def _in_any_layer(name: str) -> str:
    return re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name))
