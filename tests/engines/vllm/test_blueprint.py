"""Which route an adapter takes to vLLM, and what is refused before any weights are loaded."""

import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import BitsAndBytesConfig, FineGrainedFP8Config

from tests import tiny
from tests.engines.vllm.rig import needs_vllm
from tests.launching import flags, write_rows
from vlm_grpo.cli import main
from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.families.adapters import why_merged
from vlm_grpo.planning.model import empty_model


def lora(*targets, **options):
    return LoraConfig(target_modules=list(targets or ["o_proj"]), **options)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("kind", "adapter", "reason"),
    [
        ("text", None, "exactly one LoRA adapter"),
        ("text", IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "exactly one LoRA adapter"),
        ("text", lora(use_dora=True), "DoRA"),
        ("text", lora("q_proj", lora_bias=True), "variant"),
        ("text", lora("lm_head"), "the head"),
        ("text", lora("embed_tokens"), "not linear"),
        ("text", lora(modules_to_save=["norm"]), "lora_modules_to_save"),
        ("text", lora(bias="all"), "more than LoRA's matrices"),
        ("text", lora(trainable_token_indices=[3]), "more than LoRA's matrices"),
        ("text", lora(r=513), "lora_r is over 512"),
        ("qwen3_moe", lora(), "mixture of experts"),
        ("llava_onevision", lora(), "llava_onevision"),
        ("gemma3", lora("q_proj"), "vision encoder"),
    ],
)
def test_what_vllm_cannot_apply_is_merged_and_then_no_weight_may_be_quantised(tiny_model, kind, adapter, reason):
    model, family = empty_model(tiny_model(kind), adapter), family_from_pretrained(tiny_model(kind))
    assert Blueprint.of(model, family, VLLMSettings()).lora == {}
    with pytest.raises(ConfigError, match=f"4 or 8 bits.*{reason}"):
        Blueprint.of(model, family, VLLMSettings(), BitsAndBytesConfig(load_in_4bit=True))
    with pytest.raises(ConfigError, match=f"vllm_quantization.*{reason}"):
        Blueprint.of(model, family, VLLMSettings(quantization="fp8"))


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm", "gemma3"])
def test_the_empty_model_asks_for_the_engine_that_the_loaded_one_does(tiny_model, kind):
    family, settings = family_from_pretrained(tiny_model(kind), max_pixels=32 * 32), VLLMSettings()
    early = Blueprint.of(empty_model(tiny_model(kind), lora(r=9)), family, settings)
    assert early == Blueprint.of(get_peft_model(tiny.load(tiny_model(kind)), lora(r=9)), family, settings)
    assert early.lora == {"enable_lora": True, "max_lora_rank": 16, "lora_target_modules": ["o_proj"]}


@pytest.mark.parametrize(
    ("settings", "is_applied"),
    [
        ({"dtype": "bfloat16"}, True),
        ({"dtype": "float32"}, False),
        ({"dtype": "float32", "device": "cpu"}, True),
        ({"dtype": "bfloat16", "model_impl": "transformers"}, False),
        ({"dtype": "bfloat16", "max_videos": 1}, False),
    ],
)
def test_the_route_of_an_adapter_on_the_encoder_follows_the_engine(tiny_model, monkeypatch, settings, is_applied):
    model, family = empty_model(tiny_model(), lora("qkv")), family_from_pretrained(tiny_model())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert bool(Blueprint.of(model, family, VLLMSettings(**settings)).lora) == is_applied


def test_a_reference_adapter_that_is_not_active_changes_nothing(tiny_model):
    model = empty_model(tiny_model(), lora())
    model.add_adapter("ref", lora("k_proj"))
    assert why_merged(model) is None


def test_a_tuned_prompt_and_a_checkpoint_that_is_stored_quantised_are_refused(tiny_model):
    family = family_from_pretrained(tiny_model("text"))
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ConfigError, match="Use LoRA"):
        Blueprint.of(get_peft_model(tiny.load(tiny_model("text")), prompt), family, VLLMSettings())
    with pytest.raises(ConfigError, match="Load the original model"):
        Blueprint.of(empty_model(tiny_model("text"), lora()), family, VLLMSettings(), FineGrainedFP8Config())


@needs_vllm
@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"use_vllm": True, "load_in_4bit": True, "use_dora": True}, "4 or 8 bits need a LoRA adapter"),
        ({"use_vllm": True, "vllm_quantization": "fp8"}, "needs an engine on a GPU"),
        ({"use_vllm": True, "vllm_quantization": "awq"}, "one of: fp8"),
        ({"vllm_quantization": "fp8"}, "no effect without vLLM"),
    ],
)
def test_train_refuses_before_it_reads_the_weights(tiny_model, tmp_path, capsys, more, message):
    pytest.importorskip("bitsandbytes")
    bare = shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    usual = flags(model_name_or_path=bare, dataset_name=write_rows(tmp_path), output_dir=tmp_path / "out")
    assert main(["train", *usual, *flags(use_peft=True, lora_target_modules="q_proj", **more)]) == 1
    assert message in capsys.readouterr().err
