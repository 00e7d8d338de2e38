"""`export`, and an adapter's folder as the model of the other commands."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests import tiny
from tests.launching import flags, launch, logged, write_rows
from vlm_grpo.cli import main
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.families.stored import BASE_DIGEST, stored_digest, stored_tensors
from vlm_grpo.runlog.settings import SETTINGS, trained_settings

PIXELS = 2_000_000  # over the limit that a model gets by default
IN_BF16 = """
import runpy, transformers.training_args
transformers.training_args.is_torch_bf16_gpu_available = lambda: True
runpy.run_module("vlm_grpo", run_name="__main__")
"""


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    """A bfloat16 base, as on the Hub, with a small update to it."""
    folder = tmp_path_factory.mktemp("adapter")
    tiny.load(tiny_model()).to(torch.bfloat16).save_pretrained(shutil.copytree(tiny_model(), folder / "base"))
    torch.manual_seed(0)
    adapted = get_peft_model(tiny.load(folder / "base").float(), LoraConfig(r=4, target_modules=["v_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-4)
    adapted.save_pretrained(folder / "adapter")
    (folder / "adapter" / BASE_DIGEST).write_text(stored_digest(str(folder / "base")))
    family_from_pretrained(tiny_model(), max_pixels=PIXELS).processor.save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def adapter(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(saved / "adapter", "adapter"))


def pairs(saved, merged):
    """Each adapted weight as exported, in the base, and as base + alpha / r × B A."""
    base, lora = load_file(saved / "base" / "model.safetensors"), load_file("adapter/adapter_model.safetensors")
    deltas = [2 * lora[name.replace("lora_A", "lora_B")] @ lora[name] for name in sorted(lora) if "lora_A" in name]
    weights = load_file(Path(merged, "model.safetensors"))
    adapted = sorted(name for name in weights if name.endswith("v_proj.weight"))
    assert adapted and all(torch.equal(weights[name].bfloat16(), base[name]) for name in weights.keys() - set(adapted))
    return [(weights[name], base[name], base[name] + delta) for name, delta in zip(adapted, deltas, strict=True)]


def test_the_merge_is_exact_in_float32_and_keeps_the_pixel_limits(saved, adapter, capsys, caplog):
    assert main(["export", "adapter", "--output", "new/merged"]) == 0
    for exported, _, exact in pairs(saved, "new/merged"):
        torch.testing.assert_close(exported, exact, rtol=1e-6, atol=1e-9)
    assert family_from_pretrained("new/merged").max_pixels == family_from_pretrained("adapter").max_pixels == PIXELS
    assert tiny.load("new/merged").dtype == torch.float32 and not list(Path("new/merged").glob("adapter*"))

    assert Path("new/merged/model.safetensors").stat().st_mode == Path("new/merged/config.json").stat().st_mode
    assert "Load this model in float32" in capsys.readouterr().err and "round back" not in caplog.text


def test_a_dtype_that_rounds_the_update_away_is_warned_of_with_the_true_share(saved, adapter, caplog):
    assert main(["export", "adapter", "--output", "small", "--dtype", "bfloat16"]) == 0
    same = torch.cat([(exported == base).flatten() for exported, base, _ in pairs(saved, "small")])
    assert f"In bfloat16, {same.float().mean():.0%} of the weights" in caplog.text
    assert AutoConfig.from_pretrained("small").text_config.dtype == torch.bfloat16
    caplog.clear()
    path = adapter / "adapter_model.safetensors"
    save_file({name: 100 * weight for name, weight in load_file(path).items()}, path)
    assert main(["export", "adapter", "--output", "large", "--dtype", "bfloat16"]) == 0
    assert main(["export", "large", "--output", "again"]) == 0
    assert "round" not in caplog.text
    torch.testing.assert_close(load_file("again/model.safetensors"), load_file("large/model.safetensors"))


def with_config(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("adapter_config.json", Path.unlink, "holds no model and no adapter"),
        ("adapter_config.json", lambda path: path.write_text("{"), "Cannot read"),
        ("adapter_config.json", with_config(base_model_name_or_path="/moved"), "correct base_model_name_or_path"),
        ("adapter_config.json", with_config(target_modules=["q_proj"]), "missing adapter keys"),
        ("adapter_model.safetensors", Path.unlink, "has no adapter_model.safetensors"),
        ("adapter_model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9]), "files are complete"),
        (BASE_DIGEST, lambda path: path.write_text("0123"), "was trained on other weights"),
        ("outdated.txt", Path.touch, "before its run was extended"),
        ("../out", lambda path: shutil.copytree("adapter", path), "already exists"),
    ],
)
def test_what_cannot_be_exported_gets_one_message_and_writes_nothing(adapter, capsys, name, damage, message):
    damage(adapter / name)
    before = set(Path().rglob("*"))
    assert main(["export", "adapter", "--output", "out"]) == 1
    assert message in capsys.readouterr().err and set(Path().rglob("*")) == before


def test_an_empty_folder_that_cannot_be_replaced_is_filled(adapter):
    Path("disk/lost+found").mkdir(parents=True)
    before = os.stat("disk").st_ino  # a mount point must stay the same folder
    assert main(["export", "adapter", "--output", "disk"]) == 0
    assert os.stat("disk").st_ino == before and not list(Path("disk").glob(".*")) and tiny.load("disk")


def train(model, *more):
    usual = flags(model_name_or_path=model, dataset_name=write_rows(Path.cwd()), max_steps=2, max_completion_length=4)
    usual += flags(per_device_train_batch_size=4, num_generations=4)
    return ["train", *usual, *flags(reward_funcs="tests.toy_rewards:varied", output_dir=Path("run").resolve()), *more]


@pytest.fixture
def base(saved, tmp_path, monkeypatch):
    """With a tensor that Transformers does not load."""
    monkeypatch.chdir(tmp_path)
    path = Path(shutil.copytree(saved / "base", "base"), "model.safetensors")
    save_file(load_file(path) | {"mtp.fc.weight": torch.ones(2, 2)}, path, {"format": "pt"})
    return path.resolve()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_is_merged_only_into_the_base_that_its_checkpoint_names(base, capsys, monkeypatch, dtype):
    monkeypatch.setattr("vlm_grpo.training.base.stored_digest", lambda *_: None)  # as version 0.1 saved it
    assert main(train("base", *flags(use_peft=True, lora_target_modules="v_proj", dtype=dtype))) == 0
    assert main(["export", "run", "--output", "out"]) == 0 and "mtp.fc.weight" in stored_tensors("out")
    save_file({name: 1.01 * weight for name, weight in load_file(base).items()}, base, {"format": "pt"})
    for folder in ("run", "run/checkpoint-2"):
        assert main(["export", folder, "--output", "other"]) == 1
        assert "was trained on other weights" in capsys.readouterr().err and not Path("other").exists()
    shutil.copytree("run", "copy", ignore=lambda _, names: [name for name in names if "adapter_" not in name])
    assert main(["export", "copy", "--output", "other"]) == 0


@pytest.mark.slow
def test_a_short_run_in_16_bits_on_zero_3_is_exported_with_all_that_it_learnt(base, capsys, caplog):
    prompt = flags(system_prompt="/no_think", max_frames=6, bf16=True, dtype="bfloat16", learning_rate=1e-6)
    Path("in_bf16.py").write_text(IN_BF16)
    with launch([Path("in_bf16.py").resolve(), *train(base.parent, *prompt)], "log") as run:
        run.succeed()
    assert main(["export", "run", "--output", "out"]) == 0 and "Load this model in float32" in capsys.readouterr().err
    name = "model.layers.0.mlp.up_proj.weight"
    start, rounded, exported = (stored_tensors(folder)[name] for folder in ("base", "run", "out"))
    assert exported.bfloat16().equal(rounded)
    assert (rounded != start).float().mean() < 0.2 and (exported != start).float().mean() > 0.9
    assert main(["export", "run", "--output", "small", "--dtype", "bfloat16"]) == 0 and "round back" in caplog.text

    assert main(["export", "out", "--output", "again"]) == 0
    for folder in ("out", "again"):
        settings, text = trained_settings(Path(folder)), Path(folder, SETTINGS).read_text()
        assert (settings["system_prompt"], settings["max_frames"]) == ("/no_think", 6)
        assert str(Path.cwd()) not in text and "mtp.fc.weight" in stored_tensors(folder)


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3, 4]},
    ],
)
def test_an_adapter_on_a_tied_head_or_embedding_is_exported_exactly(tmp_path, options):
    model = tiny.load(tiny.save("text", tmp_path / "base", text={"tie_word_embeddings": True}))
    adapted = get_peft_model(model, LoraConfig(r=4, **options))
    for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "adapter")
    assert main(["export", str(tmp_path / "adapter"), "--output", str(tmp_path / "out")]) == 0
    row = torch.arange(8)[None]
    torch.testing.assert_close(tiny.load(tmp_path / "out")(row).logits, adapted(row).logits, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_train_and_sft_go_on_training_an_adapter(saved, adapter, capsys):
    usual = flags(model_name_or_path="adapter", dataset_name=write_rows(Path()), max_steps=2, learning_rate=1e-6)
    usual += flags(question_template="")
    grpo = [*usual, *flags(reward_funcs="tests.toy_rewards:varied", max_completion_length=4, beta=0.1)]
    assert main(["train", *grpo, "--output_dir", "grpo"]) == main(["sft", *usual, "--output_dir", "sft"]) == 0
    assert logged("grpo/checkpoint-2", "kl")[0] == 0
    start = load_file("adapter/adapter_model.safetensors")
    for run in ("grpo", "sft/adapter"):
        trained = load_file(f"{run}/adapter_model.safetensors")
        assert 0 < max(float((trained[name] - start[name]).abs().max()) for name in start) < 3e-6
        assert family_from_pretrained(run).max_pixels == PIXELS
    assert main(["check", *usual[:4]]) == main(["export", "grpo", "--output", "merged"]) == 0
    assert {weight.dtype for weight in load_file("sft/model.safetensors").values()} == {torch.float32}

    evaluate = ["eval", *usual[2:4], *flags(model_name_or_path="grpo/checkpoint-2", max_completion_length=1)]
    assert main(evaluate) == 1 and "Pass --reward_funcs yourself" in capsys.readouterr().err
    assert main([*evaluate, "--reward_funcs", "accuracy"]) == 0

    refused = {"--lora_r 8": "lora_r=4, not 8", "--use_peft false": "export", "--output_dir adapter": "must not write"}
    for extra, message in refused.items():
        assert main(["train", *grpo, "--output_dir", "other", *extra.split()]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_experts_are_exported_in_the_layout_that_vllm_reads(tmp_path):
    model = tiny.load(folder := tiny.save("qwen3_vl_moe", tmp_path / "plain"))
    model.save_pretrained(folder, save_original_format=False)
    assert main(["export", folder, "--output", str(tmp_path / "out")]) == 0
    wanted, exported = model.state_dict(), load_file(tmp_path / "out" / "model.safetensors")
    experts = [name for name in wanted if ".experts." in name]
    assert experts and all(torch.equal(exported[name], wanted[name].mT) for name in experts)
    torch.testing.assert_close(tiny.load(tmp_path / "out").state_dict(), wanted, rtol=0, atol=0)
