import json
from dataclasses import replace

import pytest
from peft import LoraConfig
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from tests import tiny
from tests.launching import ROOT
from tests.planning.published import PARAMETERS, config_folder
from vlm_grpo.families import load_family
from vlm_grpo.planning.layouts import DEEPSPEED
from vlm_grpo.planning.model import empty_model, size_of
from vlm_grpo.planning.run import Zero


@pytest.mark.parametrize(("name", "parameters"), PARAMETERS.items())
def test_a_config_alone_gives_the_published_parameter_count(name, parameters, tmp_path):
    assert size_of(empty_model(config_folder(name, tmp_path))).parameters == parameters


@pytest.mark.parametrize("kind", [*tiny.VISION_KINDS, "text"])
def test_an_empty_model_has_the_sizes_of_the_loaded_one(kind, tiny_model):
    model, processor = tiny.build(kind)
    size = size_of(empty_model(tiny_model(kind)))
    assert size == size_of(model)
    stacks = [size.text, *([size.vision] if kind != "text" else [])]
    assert all(stack.parameters > stack.width**2 > 0 for stack in stacks) and size.vocabulary == len(
        model.lm_head.weight
    )
    for module in load_family(model.config, processor).tower(model):
        module.requires_grad_(False)
    assert size.with_frozen_tower() == size_of(model)
    assert 0 < size.with_lora.adapter == size.with_lora.trainable < size.parameters == size.with_lora.parameters


def test_the_deepspeed_configs_that_are_suggested_are_the_shipped_ones():
    for name, zero in DEEPSPEED.items():
        shipped = Zero.of(json.loads((ROOT / f"ds_configs/{name}.json").read_text()))
        assert zero == (shipped if zero.stage == 3 else replace(shipped, prefetch=zero.prefetch))  # only 3 prefetches


def test_an_empty_model_stays_empty_in_a_zero3_run(tiny_model, request):
    folder = tiny_model()
    request.addfinalizer(unset_hf_deepspeed_config)
    config = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
    assert config.is_zero3() and all(weight.is_meta for weight in empty_model(folder).parameters())


def test_the_lora_that_is_suggested_leaves_a_frozen_vision_encoder_frozen(tiny_model):
    built = size_of(empty_model(tiny_model(), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")))
    whole = size_of(empty_model(tiny_model()))
    assert whole.with_lora == built != built.with_frozen_tower() == whole.with_frozen_tower().with_lora
