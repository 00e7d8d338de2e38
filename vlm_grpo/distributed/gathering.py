"""Sharded modules made whole, so that each rank can call them by itself. DeepSpeed's trace is left as it was."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

HOOK_OWNERS = ("deepspeed.", f"{__package__}.")


@contextmanager
def unsharded(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Every rank must enter. Inside, the modules may be called any number of times, with no gradient."""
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
