from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.packing.test_attention import PlainVarlen, dense_attention
from vlm_grpo.families.layers import Layer
from vlm_grpo.packing import windows
from vlm_grpo.packing.attention import segments_disagreement
from vlm_grpo.packing.kernels import VarlenFlash
from vlm_grpo.packing.layout import PackedLayout

LAYOUT = PackedLayout((14, 2, 30), ((3, 1, 9), (12,), (20, 2)), (((1, 4), (5, 13)), (), ((10, 20),)))
CPU = torch.device("cpu")


def oracle(query, key, value, window, whole_images):
    """One softmax under a dense mask. A token is (piece, completion or -1, position, image or -1)."""
    tokens = []
    for piece, length in enumerate(LAYOUT.prefix_lengths):
        spans = list(enumerate(LAYOUT.images[piece]))
        tokens += [(piece, -1, at, next((n for n, (a, b) in spans if a <= at < b), -1)) for at in range(length)]
    for row, (piece, length) in enumerate(zip(LAYOUT.owners, LAYOUT.row_lengths, strict=True)):
        tokens += [(piece, row, LAYOUT.prefix_lengths[piece] + at, -1) for at in range(length)]
    piece, row, at, image = torch.tensor(tokens).T
    mask = (at[:, None] >= at) | ((image[:, None] == image) & (image >= 0) & whole_images)
    mask &= (piece[:, None] == piece) & ((row[:, None] == row) | (row == -1)) & (at[:, None] - at < (window or 999))
    scores, value = dense_attention(query, key, value, mask[len(key) - len(query) :], 0.3)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("last_layer", [False, True])
@pytest.mark.parametrize(("window", "whole_images"), [(1, False), (5, False), (5, True), (49, False), (None, True)])
def test_each_path_equals_a_dense_mask(monkeypatch, window, whole_images, last_layer, flash):
    if flash:
        monkeypatch.setattr(windows, "window_kernel_for", lambda *_: VarlenFlash(PlainVarlen()))
    torch.manual_seed(0)
    tokens, skipped = LAYOUT.prefix_tokens + sum(LAYOUT.row_lengths), LAYOUT.prefix_tokens * last_layer
    inputs = [torch.randn(n, heads, 8, requires_grad=True) for n, heads in [(tokens - skipped, 4), *[(tokens, 2)] * 2]]
    outputs = (
        windows.attend_in(Layer(None, window=window, whole_images=whole_images), LAYOUT, *inputs, 0.3),
        oracle(*inputs, window, whole_images),
    )
    grad = torch.randn_like(outputs[0])
    torch.testing.assert_close(*([output, *torch.autograd.grad(output, inputs, grad)] for output in outputs))


def test_the_self_check_passes_a_right_kernel_and_catches_a_window_that_is_off_by_one():
    class OffByOne(VarlenFlash):
        def forward(self, query, key, value, segments):
            return super().forward(query, key, value, replace(segments, window=segments.window + 1))

    trial = replace(windows.TRIAL, scale=16**-0.5)
    assert segments_disagreement(VarlenFlash(PlainVarlen()), trial, CPU, torch.float32, 16) is None
    assert "differs" in segments_disagreement(OffByOne(PlainVarlen()), trial, CPU, torch.float32, 16)


def test_a_self_check_may_come_inside_a_checkpointed_layer_that_runs_again_without_it():
    trial = replace(windows.TRIAL, scale=16**-0.5)
    checked = cache(lambda: segments_disagreement(VarlenFlash(PlainVarlen()), trial, CPU, torch.float32, 16))

    def layer(hidden):
        assert checked() is None
        return hidden.sin()

    hidden = torch.arange(3.0, requires_grad=True)
    checkpoint(layer, hidden, use_reentrant=False).sum().backward()
    assert torch.equal(hidden.grad, hidden.cos())
