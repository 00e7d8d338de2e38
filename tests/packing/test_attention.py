from types import SimpleNamespace

import pytest
import torch

from vlm_grpo.packing.attention import MergedAttention, attend, attend_sdpa, disagreement
from vlm_grpo.packing.kernels import CpuFlash, VarlenFlash
from vlm_grpo.packing.layout import PackedLayout

LAYOUT = PackedLayout((9, 1, 40), ((3, 1, 7), (4,), (33, 2)))
SCALE = 0.3


def dense_attention(query, key, value, mask, scale):
    key, value = (tensor.repeat_interleave(query.size(1) // key.size(1), 1) for tensor in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~mask, -torch.inf)
    return scores, value


def oracle(query, key, value, layout, scale):
    """One softmax under a dense mask."""
    pieces = range(len(layout.prefix_lengths))
    segments = [(piece, -1, layout.prefix_lengths[piece]) for piece in pieces]
    segments += [(piece, row, n) for piece in pieces for row, n in enumerate(layout.completion_lengths[piece])]
    piece, row = torch.tensor([(piece, row) for piece, row, n in segments for _ in range(n)]).T
    mask = ((piece[:, None] == piece) & ((row[:, None] == row) | (row == -1))).tril()
    scores, value = dense_attention(query, key, value, mask[len(key) - len(query) :], scale)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


class PlainVarlen:
    """The two GPU operators in plain tensor code. Each call is also bound to the operator's real schema."""

    @staticmethod
    def bind(name, args, kwargs):
        schema = getattr(torch.ops.aten, name).default._schema
        assert torch._C._check_schema_allow_fake_script_object(schema, *args, **kwargs)
        call = SimpleNamespace(**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs)
        ends = call.cum_seq_q, call.cum_seq_k
        assert all(end.dtype == torch.int32 for end in ends) and call.dropout_p == 0
        assert call.max_q >= max(2, ends[0].diff().max()) and call.max_k >= ends[1].diff().max()
        assert (len(call.query), len(call.key)) == tuple(int(end[-1]) for end in ends)
        of_query, of_key = (torch.repeat_interleave(end.diff()) for end in ends)
        mask = of_query[:, None] == of_key
        # A segment's last query lines up with its last key.
        ahead = torch.arange(len(of_key)) - (torch.arange(len(of_query)) + (ends[1] - ends[0])[1:][of_query])[:, None]
        if (window := getattr(call, "window_size_left", None)) is not None:
            mask &= (ahead >= -window) & (ahead <= call.window_size_right)
        return call, mask & (ahead <= 0) if call.is_causal else mask

    def _flash_attention_forward(self, *args, **kwargs):
        call, mask = self.bind("_flash_attention_forward", args, kwargs)
        scores, value = dense_attention(call.query, call.key, call.value, mask, call.scale)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1), None, None, None

    def _flash_attention_backward(self, *args, **kwargs):
        call, mask = self.bind("_flash_attention_backward", args, kwargs)
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in (call.query, call.key, call.value)]
            scores, value = dense_attention(*inputs, mask, call.scale)
            weights = (scores - call.logsumexp[..., None]).exp()  # from the log-sum-exp given, as the kernel does
            pull = torch.einsum("qhd,khd->hqk", call.grad_out, value) - (call.grad_out * call.out).sum(-1).T[..., None]
            return torch.autograd.grad((weights * pull).sum(), inputs)


PATHS = {
    "cpu_flash": lambda *tensors: MergedAttention.apply(*tensors, CpuFlash(), None),
    "varlen": lambda *tensors: MergedAttention.apply(*tensors, VarlenFlash(PlainVarlen()), None),
    "sdpa": attend_sdpa,
}


def assert_agrees(path, layout, skipped):
    torch.manual_seed(0)
    tokens = layout.prefix_tokens + sum(layout.row_lengths)
    inputs = [torch.randn(n, heads, 16).requires_grad_() for n, heads in [(tokens - skipped, 4), *[(tokens, 2)] * 2]]
    grad = torch.randn_like(inputs[0])
    found, wanted = path(*inputs, layout, SCALE), oracle(*inputs, layout, SCALE)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, grad), torch.autograd.grad(wanted, inputs, grad))


@pytest.mark.parametrize("skipped", [0, LAYOUT.prefix_tokens])
@pytest.mark.parametrize("path", PATHS)
def test_output_and_gradients_equal_a_dense_masks(path, skipped):
    assert_agrees(PATHS[path], LAYOUT, skipped)


def test_a_prompt_of_one_token_has_an_empty_prefix():
    assert_agrees(attend, PackedLayout((0, 5), ((3, 2), (4,))), 0)


def test_the_gpu_operator_gives_its_log_sum_exp_as_heads_by_tokens():
    from torch.nn.attention.varlen import _varlen_attn_fake

    query, key, ends = torch.empty(10, 4, 16), torch.empty(7, 2, 16), torch.tensor([0, 10])
    assert _varlen_attn_fake(query, key, key, ends, ends, 10, 7)[1].shape == (4, 10)


def test_the_start_up_check_passes_a_right_kernel_and_catches_a_wrong_one():
    class Unscaled(CpuFlash):
        def forward(self, *args):
            output, lse = super().forward(*args)
            return output, lse * 2

    cpu = torch.device("cpu")
    assert disagreement(CpuFlash(), cpu, torch.bfloat16, 64) is None
    assert disagreement(VarlenFlash(PlainVarlen()), cpu, torch.float32, 16) is None
    assert "differs from plain PyTorch" in disagreement(Unscaled(), cpu, torch.bfloat16, 64)
    assert "_flash_attention_forward" in disagreement(VarlenFlash(), cpu, torch.bfloat16, 64)


@pytest.mark.parametrize(
    ("form", "is_wrong"),
    [
        ("a packed row in the last layer", lambda key, segments: key.storage_offset() > 0),
        ("segments of one token", lambda key, segments: set(segments.query_lengths) == {1}),
        ("a vision tower's windows", lambda key, segments: key.size(1) == 4),
    ],
)
def test_the_start_up_check_catches_a_kernel_that_is_wrong_in_one_form(form, is_wrong):
    class Wrong(CpuFlash):
        def forward(self, query, key, value, segments):
            output, lse = super().forward(query, key, value, segments)
            return output * (torch.nan if is_wrong(key, segments) else 1), lse

    assert disagreement(Wrong(), torch.device("cpu"), torch.bfloat16, 64).endswith(f"on {form}")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_kernel_agrees_with_sdpa():
    assert disagreement(VarlenFlash(), torch.device("cuda"), torch.bfloat16, 128) is None
