"""ZeRO-3 gathers a layer at a time, or whole modules for one rank's use, and keeps the trace that it prefetches by.

By default it hooks every submodule, and the hooks take longer than a GPU's arithmetic. It prefetches only while each
pass calls the modules of its recorded trace in order. A leaf module is hooked as one, so that order also stays the
same when LoRA's reference pass skips the adapters.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import GradientCheckpointingLayer, TrainerCallback, TrainingArguments
from trl.models.utils import add_hooks, remove_hooks

from vlm_grpo.errors import ConfigError

HOOK_OWNERS = ("deepspeed.", __name__)


class LeafModules(TrainerCallback):
    """Marks the leaves once DeepSpeed's engines exist, and hooks the models again.

    An engine that finds leaves when it is built also reduces their gradients from one module hook. That hook fires
    too early if the module's input needs no gradient, as with LoRA's first layer, and the gradient is lost. Marked
    later, each parameter keeps its own gradient hook.
    """

    def __init__(self, models: Callable[[], Sequence[Any]]) -> None:
        """`models` gives the wrapped policy, then any other wrapped model."""
        self.models = models
        self._marked: list[tuple[Any, list[nn.Module]]] = []

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        for number, engine in enumerate(self.models()):
            if not hasattr(engine, "zero_optimization_stage") or engine.zero_optimization_stage() != 3:
                continue
            if (args.gradient_checkpointing_kwargs or {}).get("early_stop") is False:
                raise ConfigError(
                    "ZeRO-3 releases the weights of a layer that is recomputed to its end, and the backward pass then "
                    "fails. Remove early_stop from gradient_checkpointing_kwargs."
                )
            leaves = _new_leaves(engine.module)
            _mark(engine, leaves, True)
            self._marked.append((engine, leaves))
            if number == 0:
                _trace_training_passes(engine.optimizer.parameter_offload)

    def on_train_end(self, *_: object, **__: object) -> None:
        while self._marked:  # so that a later engine is not built on them
            _mark(*self._marked.pop(), False)


def _new_leaves(model: nn.Module) -> list[nn.Module]:
    """Layers, adapted modules, and the modules that have no submodules.

    The last is for the embedding. To see how soon a module that is no leaf is needed again, DeepSpeed counts none of
    the leaves' weights, so it would stay gathered for the whole pass and use up the room for prefetching.
    """
    from deepspeed.utils import z3_leaf_module

    kinds = GradientCheckpointingLayer, BaseTunerLayer, AuxiliaryTrainingWrapper
    return [m for m in model.modules() if (isinstance(m, kinds) or not any(m.children())) and not z3_leaf_module(m)]


def _mark(engine: Any, modules: Sequence[nn.Module], as_leaves: bool) -> None:
    from deepspeed.utils import set_z3_leaf_module

    remove_hooks(engine)
    for module in modules:
        set_z3_leaf_module(module, as_leaves)
    for weight in engine.module.parameters():
        vars(weight).pop("ds_z3_leaf_module", None)
    add_hooks(engine)


def _trace_training_passes(offload: Any) -> None:
    """A pass with no gradient follows the start of a training pass's trace, but must never be recorded as the trace."""

    def after_forward(*_: object) -> None:
        coordinator = offload.get_param_coordinator()
        if torch.is_grad_enabled():
            return
        if coordinator.is_record_trace():
            coordinator._invalidate_trace()
        coordinator._clean_inflight_param_registry()  # prefetched for a backward pass that will not come

    offload.forward_hooks.append(offload.module.register_forward_hook(after_forward))


@contextmanager
def unsharded(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Every rank must enter. Inside, each may call the modules by itself, any number of times, with no gradient."""
    sharded: list[Any] = [weight for module in modules for weight in module.parameters() if hasattr(weight, "ds_id")]
    if not sharded:
        yield
        return
    from deepspeed.runtime.zero import GatheredParameters, ZeroParamStatus

    with ExitStack() as stack:
        stack.enter_context(GatheredParameters([w for w in sharded if w.ds_status == ZeroParamStatus.NOT_AVAILABLE]))
        for submodule in (submodule for module in modules for submodule in module.modules()):
            stack.enter_context(_suspended(submodule._forward_pre_hooks))
            stack.enter_context(_suspended(submodule._forward_hooks))
        yield


@contextmanager
def _suspended(hooks: dict[int, Any]) -> Iterator[None]:
    """Take ZeRO-3's hooks out and put the same ones back. Registering them again would throw its trace away."""
    before = dict(hooks)
    for key, hook in before.items():
        if str(getattr(hook, "__module__", "")).startswith(HOOK_OWNERS):
            del hooks[key]
    try:
        yield
    finally:
        restored = before | hooks
        hooks.clear()
        hooks.update(restored)
