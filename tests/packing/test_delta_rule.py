import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as in_torch

from tests.launching import Launch
from vlm_grpo.packing import delta_rule
from vlm_grpo.packing.delta_rule import padded_rule, rule_disagreement, varlen_rule

FLA = Path(sys.prefix, "fla")
SLOW, SIZES = partial(padded_rule, in_torch), (2, 4, 16, 8)


def kernel(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu):
    """flash-linear-attention's call, computed token by token."""
    assert len(q) == 1 and output_final_state and use_qk_l2norm_in_kernel and cu_seqlens.equal(cu_seqlens_cpu)
    q, k = (x[0] * (x[0].square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.size(2) // x.size(1), 1) for x in (q, k))
    outputs, states = [], []
    for number, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = q.new_zeros(SIZES[1:]) if initial_state is None else initial_state[number]
        for at in range(start, end):
            state = state * g[0, at, :, None, None].exp()
            error = v[0, at] - torch.einsum("hk,hkv->hv", k[at], state)
            state = state + torch.einsum("hk,hv,h->hkv", k[at], error, beta[0, at])
            outputs.append(torch.einsum("hk,hkv->hv", q[at], state) / SIZES[2] ** 0.5)
        states.append(state)
    return torch.stack(outputs)[None], torch.stack(states)


def check(kernel):
    return rule_disagreement(partial(varlen_rule, kernel, SLOW), SLOW, torch.device("cpu"), torch.float32, SIZES)


def test_the_padded_rule_equals_the_recurrence_and_so_passes_the_self_check(monkeypatch):
    monkeypatch.setattr("vlm_grpo.packing.kernels.TOLERANCE", 1e-5)
    assert check(kernel) is None


def ignores_the_bounds(*tensors, cu_seqlens, cu_seqlens_cpu, **options):
    whole = cu_seqlens[[0, -1]]
    states = kernel(*tensors, cu_seqlens=cu_seqlens, cu_seqlens_cpu=cu_seqlens, **options)[1]
    return kernel(*tensors, cu_seqlens=whole, cu_seqlens_cpu=whole, **options)[0], states


def loses_the_states_gradient(*tensors, **options):
    output, states = kernel(*tensors, **options)
    return output, states.detach()


def does_not_compile(*tensors, **options):
    raise ImportError("no Triton\nmore")


@pytest.mark.parametrize("faulty", [ignores_the_bounds, loses_the_states_gradient, does_not_compile])
def test_the_self_check_catches_a_faulty_kernel(faulty):
    assert ("ImportError: no Triton" if faulty is does_not_compile else "differs") in check(faulty)


def test_a_gpu_without_the_package_warns_and_uses_pytorch(monkeypatch, caplog):
    monkeypatch.setattr(delta_rule, "find_spec", lambda name: None)
    rule = delta_rule._choose.__wrapped__(in_torch, torch.device("cuda"), torch.bfloat16, SIZES)
    assert rule.func is padded_rule and "pip install flash-linear-attention" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")
@pytest.mark.skipif(not FLA.is_dir(), reason="needs flash-linear-attention as `launch/install.sh test` installs it")
def test_the_real_kernel_agrees_through_forked_states_with_grouped_heads(tmp_path):
    command = [sys.executable, "-m", "tests.packing.interpreted_fla", FLA]
    with Launch(command, tmp_path / "log", {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}) as job:
        job.succeed()
