import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from vlm_grpo.engines.vllm.weights import PolicyWeights, values

ADAPTERS = {
    "lora": {"target_modules": ["q_proj", "v_proj"]},
    "all-linear": {"target_modules": "all-linear", "use_rslora": True},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "bias": {"target_modules": ["q_proj"], "lora_bias": True},
    "embedding": {"target_modules": ["embed_tokens", "lm_head"]},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "new tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 4]},
}


def adapted(options, dtype=torch.float32, **text):
    model = get_peft_model(tiny.build("text", text)[0].to(dtype), LoraConfig(r=4, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_plain_model_with_the_synced_weights_computes_what_the_adapted_one_does(kind):
    model, plain, row = adapted(ADAPTERS[kind]), tiny.build("text")[0], torch.arange(8)[None]
    assert not torch.allclose(plain(row).logits, model(row).logits, atol=1e-3)
    plain.load_state_dict(values(PolicyWeights(model).weights))
    torch.testing.assert_close(plain(row).logits, model(row).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_syncs_leave_every_bit_of_a_bf16_model_and_apply_the_adapter_once(kind):
    model, row = adapted(ADAPTERS[kind], torch.bfloat16), torch.arange(8)[None]
    before, logits = copy.deepcopy(model.state_dict()), model(row).logits
    first = copy.deepcopy(values(PolicyWeights(model).weights))
    torch.testing.assert_close(values(PolicyWeights(model).weights), first, atol=0, rtol=0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(model(row).logits, logits)


def test_only_the_active_adapter_is_merged():
    model = adapted(ADAPTERS["lora"])
    alone = copy.deepcopy(values(PolicyWeights(model).weights))
    model.add_adapter("ref", LoraConfig(r=4, target_modules=["q_proj", "k_proj"], init_lora_weights=False))
    torch.testing.assert_close(values(PolicyWeights(model).weights), alone, atol=0, rtol=0)


def test_frozen_tensors_do_not_count_as_trained():
    model = tiny.build("qwen2_vl")[0]
    model.model.visual.requires_grad_(False)
    assert PolicyWeights(model).trained() == {name for name in model.state_dict() if ".visual." not in name}
    layers = {name.split(".")[-2] for name in PolicyWeights(adapted(ADAPTERS["lora"])).trained()}
    assert layers == {"q_proj", "v_proj"}


@pytest.mark.parametrize(("kind", "tied"), [("lora", True), ("embedding", False), ("saved head", False)])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_tied_head_is_sent_once_unless_an_adapter_unties_it(kind, tied):
    weights = PolicyWeights(adapted(ADAPTERS[kind], tie_word_embeddings=True))
    assert weights.tied == tied
    assert ("lm_head.weight" in values(weights.weights)) != tied


def test_buckets_are_bounded_and_hold_each_tensor_once():
    model = tiny.build("qwen2_vl")[0]
    buckets = PolicyWeights(model).buckets(set(model.state_dict()), 20_000)
    assert [weight.name for bucket in buckets for weight in bucket] == list(model.state_dict())
    assert all(len(bucket) == 1 or sum(weight.numel for weight in bucket) <= 20_000 for bucket in buckets)
    assert max(map(len, buckets)) > 1
