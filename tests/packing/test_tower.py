"""The vision tower's attention in one call per block, against Transformers' own."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from tests import tiny
from tests.packing.test_attention import PlainVarlen
from tests.training.fixtures import gradients, make_trainer
from vlm_grpo.families import load_family
from vlm_grpo.packing import windows
from vlm_grpo.packing.hooks import segmented_tower
from vlm_grpo.packing.kernels import CpuFlash, VarlenFlash

BLOCKS = 2


@pytest.mark.parametrize("kernel", [CpuFlash(), VarlenFlash(PlainVarlen()), None], ids=["cpu", "varlen", "rejected"])
@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_features_and_gradients_equal_transformers_own(kind, kernel):
    model, processor = tiny.build(kind)
    family = load_family(model.config, processor)
    prompt, [tower] = family.encode(tiny.mixed_examples()[1]), family.tower(model)
    before, results = tower.config._attn_implementation, []
    for context in (nullcontext(), segmented_tower(model, family)):
        with context, patch.object(windows, "kernel_for", return_value=kernel) as asked:
            features = family.image_features(model, prompt)
            results.append([features, *torch.autograd.grad(features.square().sum(), list(tower.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert asked.call_count == BLOCKS and tower.config._attn_implementation == before


def test_a_tower_with_a_flash_attention_keeps_it():
    model, processor = tiny.build("qwen2_vl")
    model.config.vision_config._attn_implementation = "flash_attention_2"
    with segmented_tower(model, load_family(model.config, processor)):
        assert model.config.vision_config._attn_implementation == "flash_attention_2"


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shared", [True, False])
def test_every_pass_and_generation_use_it_unless_the_prompt_is_not_shared(tiny_model, tmp_path, shared, frozen):
    flags = {"share_prompt": shared, "freeze_vision_tower": frozen, "beta": 0.1, "max_completion_length": 2}
    trainer = make_trainer(tiny_model("qwen2_5_vl"), tmp_path, keywords={"rollout_func": None}, **flags)
    used = set()
    for model in (trainer.model, trainer.ref_model):
        for layer in (model.model.visual.blocks[0].attn, model.get_decoder().layers[0].self_attn):
            layer.register_forward_pre_hook(lambda module, _: used.add(module.config._attn_implementation))
    assert gradients(trainer)
    assert used == ({"segmented_flash", "shared_prompt"} if shared else {"sdpa"})
