"""The limit on running sequences, which vLLM compares with a hybrid model's cache blocks."""

import pytest
import torch
from transformers import AutoConfig

from tests.planning.published import HYBRID_9B, HYBRID_27B, SEVEN_B, config_folder
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.planning import engine
from vlm_grpo.planning.engine import VLLMGpu, max_num_seqs
from vlm_grpo.planning.model import empty_model, size_of
from vlm_grpo.planning.run import GIB

H100 = 79.2 * GIB


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    sizes = [140 * GIB, H100]
    monkeypatch.setattr(torch.cuda, "device_count", sizes.__len__)
    monkeypatch.setattr(engine, "device_memory", lambda device: sizes[device.index])
    return sizes


@pytest.mark.parametrize(
    ("name", "settings", "block_tokens"),
    [
        (HYBRID_9B, VLLMSettings(mode="colocate"), 528),
        (HYBRID_27B, VLLMSettings(), 784),
        (HYBRID_27B, VLLMSettings(mode="colocate", tensor_parallel_size=8), 400),  # 4 key-value heads, repeated
    ],
)
def test_the_limit_is_what_the_cache_holds_and_far_below_its_blocks(name, settings, block_tokens, tmp_path):
    """`block_tokens` is what vLLM's `_align_hybrid_block_size` gives for that config."""
    folder = config_folder(name, tmp_path)
    rows = max_num_seqs(AutoConfig.from_pretrained(folder), settings, "bfloat16")
    gpu = VLLMGpu(size_of(empty_model(folder)), H100, settings.memory_share, settings.tensor_parallel_size, 2)
    assert gpu.block == block_tokens * gpu.per_token
    blocks = gpu.cache(rows) // gpu.block
    assert 32 < rows <= blocks // 4 <= rows + 1  # a sequence has three blocks of states, and one of keys


def test_the_limit_follows_the_precision_and_the_share(tmp_path):
    config = AutoConfig.from_pretrained(config_folder(HYBRID_9B, tmp_path))

    def rows(policy="bfloat16", **settings):
        return max_num_seqs(config, VLLMSettings(**settings), policy)

    assert rows("float32") < rows() == rows("float32", dtype="bfloat16")
    assert rows(mode="colocate") < rows(mode="colocate", quantization="fp8")
    assert rows(engine_kwargs={"gpu_memory_utilization": 0.4}) == rows(gpu_memory_utilization=0.4) < rows()
    assert rows(gpu_memory_utilization=0.1) == 1  # vLLM then says that its share is too small


def test_there_is_no_limit_where_vllm_needs_none(tmp_path, gpus):
    plain, hybrid = (AutoConfig.from_pretrained(config_folder(name, tmp_path)) for name in (SEVEN_B, HYBRID_9B))
    assert max_num_seqs(plain, VLLMSettings(mode="colocate"), "bfloat16") is None
    assert max_num_seqs(hybrid, VLLMSettings(device="cpu"), "bfloat16") is None
    gpus.remove(H100)
    assert max_num_seqs(hybrid, VLLMSettings(), "bfloat16") is None
