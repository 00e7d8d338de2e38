"""The bytes that one layer moves outside its matrix products, on a GPU's path: python -m benchmarks.moved_bytes

It needs no GPU. A checkpointed layer of the published size runs forwards and backwards on meta tensors in bf16, and
each operator's inputs and outputs are summed. Flash attention and the delta rule's kernel count as matrix products.
It exits with 1 if the fused norms save less than 30%.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, PreTrainedConfig, Qwen2_5_VLTextConfig, Qwen3_5TextConfig

from vlm_grpo.families.layers import layers_of
from vlm_grpo.packing.hooks import shared_prompt
from vlm_grpo.packing.kernels import VarlenFlash
from vlm_grpo.packing.layout import PackedLayout

TARGET = 0.3
LAYOUT = PackedLayout((820,) * 7, ((190,) * 8,) * 7)  # 16,380 tokens
PRODUCTS = {"mm", "addmm", "bmm", "_flash_attention_forward", "_flash_attention_backward"}
NO_TRAFFIC = {"empty", "empty_like", "new_empty", "_unsafe_view"}


def _qwen3_5(kind: str) -> PreTrainedConfig:
    """Its default sizes are those of the 9B model."""
    return Qwen3_5TextConfig(num_hidden_layers=2, layer_types=[kind, "full_attention"])


LAYERS = {  # the first of two is counted, since the last skips the prompts
    "Qwen2.5-VL-7B": Qwen2_5_VLTextConfig(
        hidden_size=3584, intermediate_size=18944, num_attention_heads=28, num_key_value_heads=4, num_hidden_layers=2
    ),
    "Qwen3.5-9B, delta net": _qwen3_5("linear_attention"),
    "Qwen3.5-9B, attention": _qwen3_5("full_attention"),
}


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and operator.overloadpacket.__name__ not in PRODUCTS | NO_TRAFFIC:
            self.bytes += sum(_size(leaf) for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor))
        return result


def _size(tensor: Tensor) -> int:
    """A broadcast value is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.element_size()


class UncountedRule(torch.autograd.Function):
    """The shapes of what flash-linear-attention gives."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        query, _, value, *_, lengths, _ = ctx.inputs = inputs
        states = len(lengths), value.size(1), query.size(2), value.size(2)
        return value.new_empty(value.shape), value.new_empty(states, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        return tuple(each.new_empty(each.shape) if isinstance(each, Tensor) else None for each in ctx.inputs)


class FlashShapes(VarlenFlash):
    def forward(self, query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return query.new_empty(query.shape), query.new_empty(query.size(1), len(query), dtype=torch.float32)

    def backward(self, grad: Tensor, *inputs: Any) -> Any:  # type: ignore[override]
        return [each.new_empty(each.shape) for each in inputs[:3]]


class FusedNorm(torch.autograd.Function):
    """The forward kernel, which has no meta twin, moves what a copy does."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, shape: list[int], weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        scales = hidden.new_empty(*hidden.shape[:-1], 1, dtype=torch.float32)
        ctx.save_for_backward(hidden, scales, weight)
        return hidden.clone(), scales

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, scales, weight = ctx.saved_tensors
        grads = torch.ops.aten._fused_rms_norm_backward(grad, hidden, weight.shape, scales, weight, [True, True])
        return grads[0], None, grads[1], None


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Give meta tensors the kernels that a GPU has. PyTorch still decides whether a call of `rms_norm` gets its own."""
    autocast = torch.autocast  # which has no meta device, and nothing to do for 16-bit weights
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch("vlm_grpo.packing.attention.kernel_for", lambda *_: FlashShapes()),
        patch("vlm_grpo.packing.delta_net.rule_for", lambda *_: UncountedRule.apply),
        patch("torch.autocast", lambda device, **options: autocast("cpu", **options)),
    ):
        library.impl("_fused_rms_norm", FusedNorm.apply, "AutogradMeta")
        yield


def moved_bytes(config: PreTrainedConfig, fused: bool, layout: PackedLayout = LAYOUT, device: str = "meta") -> int:
    with torch.device(device):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train()
        tokens = layout.prefix_tokens + sum(layout.row_lengths)
        hidden = torch.zeros(1, tokens, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        angles = model.rotary_emb(hidden, torch.arange(tokens).expand(3, 1, -1))
    model.gradient_checkpointing_enable()
    with (
        nullcontext() if fused else patch("vlm_grpo.packing.hooks.norms_of", lambda _: {}),
        shared_prompt(model, layout) as attender,
        Traffic() as traffic,
    ):
        output = layers_of(model)[0].block(hidden, position_embeddings=angles, attender=attender)
        output.backward(torch.empty_like(output))
    return traffic.bytes


def main() -> int:
    print("| layer | the model's norms, GB | fused norms, GB | saved |\n|---|---|---|---|")
    savings = []
    for name, config in LAYERS.items():
        with as_on_a_gpu():
            before, after = (moved_bytes(config, fused) for fused in (False, True))
        savings.append(1 - after / before)
        print(f"| {name} | {before / 1e9:.1f} | {after / 1e9:.1f} | {savings[-1]:.0%} |")
    return int(min(savings) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
