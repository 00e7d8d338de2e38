"""The fused norms against the models' own."""

import copy
from functools import partial
from importlib import import_module

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import moved_bytes
from vlm_grpo.families.layers import PACKABLE, norms_of
from vlm_grpo.packing.forwards import NORM_FORWARDS

BF16, FLOAT32, WIDTH = torch.bfloat16, torch.float32, 128
FOLDERS = sorted({name.removesuffix("_text") for name in PACKABLE} | {"internvl"})
MODULES = [import_module(f"transformers.models.{folder}.modeling_{folder}") for folder in FOLDERS]
CLASSES = {name: kind for module in MODULES for name, kind in vars(module).items() if "RMSNorm" in name}
BUILDERS = CLASSES | {"Gemma4 with no weight": partial(CLASSES["Gemma4RMSNorm"], with_scale=False)}
ONE_OF_EACH = ["Qwen2_5_VLRMSNorm", "Qwen3_5RMSNorm", "Qwen3_5RMSNormGated", "Gemma4RMSNorm"]


def built(name):
    """A norm with trained weights and a large epsilon, its fused forward, and its inputs."""
    torch.manual_seed(0)
    norm = BUILDERS[name](WIDTH, eps=0.1)
    for weight in norm.parameters():
        weight.data = (weight.data + 0.3 * torch.randn(WIDTH)).to(BF16).float()
    (form,) = (form for form, norms in norms_of(norm).items() if norms)
    return norm, NORM_FORWARDS[form], [*torch.randn(1 + (form == "gated"), 512, WIDTH).to(BF16).float()]


def outcome(forward, norm, inputs, weights=FLOAT32, values=FLOAT32):
    """The output and the gradients."""
    norm, inputs = copy.deepcopy(norm).to(weights), [each.to(values).requires_grad_() for each in inputs]
    output = forward(norm, *inputs)
    grad = torch.arange(output.numel()).view_as(output).sin().to(BF16).to(output.dtype)
    return [output, *torch.autograd.grad(output, [*inputs, *norm.parameters()], grad)]


@pytest.mark.parametrize("name", BUILDERS)
def test_every_norm_of_a_packed_model_has_a_fused_twin_that_agrees_in_float32(name):
    norm, fused, inputs = built(name)
    torch.testing.assert_close(outcome(fused, norm, inputs), outcome(type(norm).forward, norm, inputs))


@pytest.mark.parametrize("weights", [BF16, FLOAT32])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_in_bf16_it_gives_the_same_dtypes_and_is_no_less_accurate(name, weights):
    norm, fused, inputs = built(name)
    exact = outcome(type(norm).forward, norm, inputs)
    ours, theirs = (outcome(forward, norm, inputs, weights, BF16) for forward in (fused, type(norm).forward))
    for own, other, wanted in zip(ours, theirs, exact, strict=True):
        assert own.dtype == other.dtype
        assert (own - wanted).norm() <= (other - wanted).norm() + 1e-5 * wanted.norm()


def test_a_weight_too_small_to_change_one_in_16_bits_still_changes_the_output():
    norm, fused, (hidden,) = built("Qwen3_5RMSNorm")
    norm.to(BF16).requires_grad_(False).weight.data.zero_()
    before = fused(norm, hidden.to(BF16))
    norm.weight.data.fill_(0.002)
    assert fused(norm, hidden.to(BF16)).float().norm() / before.float().norm() == pytest.approx(1.002, abs=5e-4)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch, though no GPU")
@pytest.mark.parametrize(("weights", "values"), [(BF16, BF16), (FLOAT32, BF16), (BF16, FLOAT32)])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_gpu_runs_the_fused_kernel_under_autocast_with_any_dtypes(name, weights, values, monkeypatch):
    norm, fused, inputs = built(name)
    seen = {}

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen[operator.overloadpacket.__name__] = args
            return operator(*args, **(kwargs or {}))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # or autocast turns itself off
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    with torch.autocast("cuda", BF16):
        monkeypatch.undo()
        with FakeTensorMode():
            norm.weight = torch.nn.Parameter(torch.empty(WIDTH, dtype=weights, device="cuda"), requires_grad=False)
            with Operators():
                fused(norm, *(torch.empty(4, WIDTH, dtype=values, device="cuda") for _ in inputs))
    stays_narrow = weights == values == BF16 and name != "Qwen3_5RMSNorm"
    assert "pow" not in seen and seen["_fused_rms_norm"][0].dtype == (BF16 if stays_narrow else FLOAT32)


def test_a_class_of_the_same_name_from_other_code_is_left_alone():
    assert not any(norms_of(type("LlamaRMSNorm", (torch.nn.Module,), {})()).values())


def test_the_packed_pass_uses_them():
    with moved_bytes.as_on_a_gpu():
        config = moved_bytes.LAYERS["Qwen3.5-9B, delta net"]
        assert moved_bytes.moved_bytes(config, fused=True) < moved_bytes.moved_bytes(config, fused=False)
