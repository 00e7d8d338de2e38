"""The lean MLP, and the attention results that its saving pays for."""

import weakref
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import silu
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from vlm_grpo.packing import forwards
from vlm_grpo.packing.hooks import shared_prompt
from vlm_grpo.packing.kernels import CpuFlash
from vlm_grpo.packing.layout import PackedLayout

LAYOUT, TOKENS, LAYERS = PackedLayout((9,), ((3, 5),)), 17, 4


def load(folder, inner, **checkpointing):
    """Four layers of width 128."""
    model = tiny.load(tiny.save("text", folder, text={"num_hidden_layers": LAYERS, "intermediate_size": inner}))
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    return model.train()


def backward(model):
    model.zero_grad()
    with shared_prompt(model, LAYOUT) as attender:
        model(torch.arange(TOKENS)[None], attender=attender, use_cache=False).logits.square().mean().backward()
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swiglu_equals_autograds_to_the_bit(dtype):
    *inputs, grad = (tensor.requires_grad_() for tensor in torch.randn(3, 7, 64).to(dtype).unbind())
    outputs = forwards.SwiGLU.apply(*inputs), silu(inputs[0]) * inputs[1]
    found, wanted = ([output, *torch.autograd.grad(output, inputs, grad)] for output in outputs)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("inner", "rerun"), [(32, 4), (64, 3), (256, 0)])
def test_attention_runs_again_only_in_layers_that_the_saving_does_not_cover(tmp_path, inner, rerun, reentrant):
    model = load(tmp_path, inner, use_reentrant=reentrant)
    with patch.object(CpuFlash, "forward", autospec=True, side_effect=CpuFlash.forward) as kernel:
        found = backward(model)
    assert kernel.call_count == 2 * (LAYERS + rerun)
    model.gradient_checkpointing_disable()
    torch.testing.assert_close(found, backward(model), rtol=0, atol=0)


class MostAtOnce(TorchDispatchMode):
    """The most tensors of one size that are alive together."""

    def __init__(self, size):
        super().__init__()
        self.size, self.alive, self.most = size, weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.numel() == self.size:
            self.alive.add(result.untyped_storage())
        self.most = max(self.most, len(self.alive))
        return result


def test_the_saving_is_what_the_kept_results_are_counted_against(tmp_path):
    model, inner = load(tmp_path, 301, use_reentrant=False), TOKENS * 301
    with MostAtOnce(inner) as lean:
        backward(model)
    with MostAtOnce(inner) as plain, patch("vlm_grpo.packing.hooks.is_swiglu", return_value=False):
        backward(model)
    assert plain.most - lean.most == forwards.TENSORS_SAVED


def test_a_forward_of_the_users_own_is_left_in_place(tmp_path):
    model = load(tmp_path, 64)
    own, other = (layer.mlp for layer in model.get_decoder().layers[:2])
    own.forward = torch.zeros_like
    backward(model)
    assert own.forward is torch.zeros_like and own.up_proj.weight.grad is None
    assert "forward" not in vars(other)
