from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.launching import flags, write_rows
from tests.toy_rewards import varied
from tests.training.fixtures import fixed_rollouts, gradients, make_trainer, stock_rows
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.cli import main
from vlm_grpo.errors import ConfigError
from vlm_grpo.families.lora_targets import with_targets

pytestmark = pytest.mark.slow


def adapted(model):
    return {
        name.removeprefix("base_model.model.").split(".lora_A")[0]
        for name, _ in model.named_parameters()
        if "lora_A" in name
    }


@pytest.mark.parametrize("bf16", [False, True])
def test_16_bit_weights_get_float32_masters_so_that_small_steps_count(tiny_model, tmp_path, bf16):
    model = tiny.load(tiny_model("text")).bfloat16()
    before = model.model.layers[0].mlp.up_proj.weight.float()
    flags = {"per_device_train_batch_size": 12, "num_generations": 3, "learning_rate": 1e-6, "max_steps": 1}
    args = VLMGRPOConfig(str(tmp_path), bf16=bf16, use_cpu=True, **flags)
    trainer = VLMGRPOTrainer(model, varied, args, stock_rows(False), rollout_func=fixed_rollouts)
    trainer.train()
    trainer.save_model()
    assert (tiny.load(tmp_path).model.layers[0].mlp.up_proj.weight != before).float().mean() > 0.95


def test_a_model_with_nothing_to_train_is_refused(tiny_model, tmp_path):
    get_peft_model(tiny.load(tiny_model("text")), LoraConfig()).save_pretrained(tmp_path / "adapter")
    frozen = PeftModel.from_pretrained(tiny.load(tiny_model("text")), tmp_path / "adapter")
    with pytest.raises(ConfigError, match="No weight of this model is trainable"):
        VLMGRPOTrainer(frozen, varied, VLMGRPOConfig(str(tmp_path / "run")), stock_rows(False))


@pytest.mark.parametrize(
    "kind",
    sorted({*tiny.FAMILIES, "qwen3_5", "qwen3_vl_moe", "gemma3", "gemma4", "internvl", "glm4v", "llava_onevision"}),
)
def test_lora_with_no_layers_named_takes_every_linear_layer_of_the_language_model(tiny_model, kind):
    model = tiny.load(tiny_model(kind))
    inside = set(model.get_decoder().modules())
    wanted = {
        name
        for name, each in model.named_modules()
        if each in inside and (isinstance(each, torch.nn.Linear) or name.endswith(".experts"))
    }
    found = adapted(get_peft_model(model, with_targets(LoraConfig(), model)))
    assert {name.removesuffix(".base_layer") for name in found} == wanted


@pytest.mark.parametrize(
    ("kind", "targets", "reached"),
    [
        ("qwen3_5_moe", "all-linear", ["experts.lora_B", "experts.base_layer.lora_B", "visual", "shared_expert"]),
        ("qwen3_5_moe", None, ["experts.lora_B", "in_proj_qkv"]),
        ("gemma4", ["q_proj", "v_proj"], ["vision_tower", "language_model"]),
    ],
)
def test_the_adapter_reaches_experts_and_wrapped_layers(tiny_model, tmp_path, kind, targets, reached):
    trainer = make_trainer(tiny_model(kind), tmp_path, keywords={"peft_config": LoraConfig(target_modules=targets)})
    moved = [name for name, gradient in gradients(trainer)[0].items() if gradient.any()]
    assert all(any(part in name for name in moved) for part in reached)


@pytest.mark.parametrize("command", ["train", "sft"])
def test_a_model_with_missing_weights_is_refused(tmp_path, capsys, command):
    weights = load_file(path := Path(tiny.save("qwen2_vl", tmp_path / "model"), "model.safetensors"))
    save_file({name: weight for name, weight in weights.items() if "up_proj" not in name}, path, {"format": "pt"})
    words = flags(model_name_or_path=path.parent, dataset_name=write_rows(tmp_path), output_dir=tmp_path / "run")
    words += flags(question_template="{question}")  # the rows have no reasoning for `sft` to teach
    assert main([command, *words]) == 1 and "would be random" in capsys.readouterr().err
