"""`vlm-grpo plan`, for GPUs that this machine does not have, from folders that hold no weights."""

import json
import os
import shlex
import shutil
import sys

import pytest
import yaml

from data_tools.first_color import write_video
from tests import tiny
from tests.launching import ROOT, Launch, flags, free_port, write_rows
from tests.planning.published import CONFIGS, HYBRID_9B, PARAMETERS, SEVEN_B, THIRTY_TWO_B, THREE_B, config_folder
from vlm_grpo.cli import main
from vlm_grpo.cli.trainers import read_flags
from vlm_grpo.training.build import FLAG_GROUPS

GIB = 2**30
H100 = 79.2  # GiB, as PyTorch sees it
RECIPES = {"trance": (7, H100), "geoqa": (2, H100), "char_count": (1, H100), "math_curriculum": (4, H100)}
RECIPES |= {"grounding": (2, H100), "chartqa": (1, 39.4), "video": (4, H100), "zoom": (7, H100)}
RECIPES |= {"perception": (4, H100), "distillation": (4, H100)}
ONE_GROUP = {"per_device_train_batch_size": 8, "max_completion_length": 512}  # as in TRL
ZERO3 = {"ranks": 8, "deepspeed": "zero3"}
LORA = {"use_peft": True, "lora_r": 16, "lora_target_modules": "all-linear"}
ALL_OF_IT = '{"gpu_memory_utilization": 0.95, "max_num_seqs": 64}'


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model, *words, **values):
        folder = config_folder(model, tmp_path) if model in CONFIGS else model
        capsys.readouterr()
        status = main(["plan", *flags(model_name_or_path=folder, **values), *words, "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == (0 if result["fits"] else 1)
        return result

    return run


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_its_gpus_with_room_to_spare(plan, name, tmp_path):
    path, (ranks, memory) = ROOT / f"launch/{name}.yaml", RECIPES[name]
    recipe = yaml.safe_load(path.read_text())
    teacher = {flag: config_folder(model, tmp_path) for flag, model in recipe.items() if flag.startswith("teacher_m")}
    result = plan(recipe["model_name_or_path"], config=path, gpu_memory_gb=memory, dataset_name="not_there", **teacher)
    assert result["fits"] and result["ranks"] == ranks
    assert result["peak_gib"] + result["reserve_gib"] <= 0.95 * memory
    assert any("was not read" in line for line in result["assumptions"])


def test_geoqa_does_not_fit_with_the_published_engine_share(plan):
    settings = {"config": ROOT / "launch/geoqa.yaml", "gpu_memory_gb": 80, "vllm_gpu_memory_utilization": 0.6}
    result = plan(THREE_B, **settings)
    assert not result["fits"] and result["engine_gib"] == pytest.approx(48)
    assert result["resident_gib"] == pytest.approx(PARAMETERS[THREE_B] / 2 * 18 / GIB)
    assert result["suggested_flags"][::2] == ["--vllm_gpu_memory_utilization"]
    assert plan(THREE_B, *result["suggested_flags"], **settings)["spare_share"] >= 0.05


@pytest.mark.parametrize(
    ("settings", "per_parameter"),
    [
        ({}, 16),
        ({"beta": 0.04}, 20),
        ({"ranks": 4}, 20),  # DDP holds the gradients twice
        ({"dtype": "bfloat16", "optim": "sgd", "beta": 0.04}, 4 + 4 + 2),  # float32 masters, and a 16-bit reference
        ({"ranks": 7, "deepspeed": "zero2", "beta": 0.04}, 4 + 14 / 7),
        ({"ranks": 7, "deepspeed": "zero3", "kl_reward_coef": 0.1}, 18 / 7),
        ({"ranks": 2, "deepspeed": "zero3", "bf16": False}, 20 / 2),
        ({"deepspeed": "zero3_offload", "beta": 0.04}, 0),
    ],
)
def test_what_is_resident_follows_the_precision_and_the_sharding(plan, settings, per_parameter):
    assert plan(SEVEN_B, **settings)["resident_gib"] == pytest.approx(PARAMETERS[SEVEN_B] * per_parameter / GIB)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"ranks": 8}, "--deepspeed"),
        ({"ranks": 8, "deepspeed": "zero3", "per_device_train_batch_size": 256}, "--max_tokens_per_micro_batch"),
        ({"ranks": 7, "deepspeed": "zero3", "use_vllm": True, "vllm_gpu_memory_utilization": 0.15}, None),
        ({"gpu_memory_gb": 40, "use_vllm": True, "vllm_mode": "colocate"}, "--vllm_gpu_memory_utilization"),
        ({"gpu_memory_gb": 32, "max_completion_length": 4096}, "--deepspeed"),
        ({"gpu_memory_gb": 24, "ranks": 2, "gradient_checkpointing": False}, "--gradient_checkpointing"),
        ({"gpu_memory_gb": 16, **ONE_GROUP}, "--load_in_4bit"),
        (ZERO3 | {"use_vllm": True, "vllm_max_model_length": 2_000_000}, "--vllm_max_model_length"),
        (ZERO3 | {"use_vllm": True, "vllm_mode": "colocate", "vllm_engine_kwargs": ALL_OF_IT}, "--vllm_engine_kwargs"),
        # A token budget would be refused here.
        ({"deepspeed": "zero3_offload", "per_device_train_batch_size": 160, "top_entropy_quantile": 0.2}, None),
    ],
)
def test_the_flags_that_it_suggests_do_fit(plan, settings, wanted):
    result = plan(SEVEN_B, **settings)
    assert not result["fits"] and (wanted is None or wanted in result["suggested_flags"]), result
    assert plan(SEVEN_B, *result["suggested_flags"], **settings)["fits"]
    read_flags(
        "train", FLAG_GROUPS, words_after(result["suggested_commands"][-1], "train")
    )  # it has no flag of `plan` alone


@pytest.mark.parametrize(
    ("model", "settings", "installs", "launcher"),
    [
        (SEVEN_B, {"gpu_memory_gb": 16, **ONE_GROUP}, ["pip install bitsandbytes"], "vlm-grpo"),
        (
            THREE_B,
            {"gpu_memory_gb": 16, "gradient_accumulation_steps": 16},
            ["launch/install.sh vllm"],
            "torchrun --nproc_per_node 1 -m vlm_grpo",
        ),
        (
            SEVEN_B,
            {"ranks": 8, "machines": 2, "top_p": 0.9},  # with which vLLM would be refused
            [],
            'torchrun --nnodes 2 --node_rank "$MACHINE_RANK" --master_addr "$MAIN_IP" --nproc_per_node 4 -m vlm_grpo',
        ),
    ],
)
def test_a_remedy_comes_with_its_install_step_and_its_launcher(plan, model, settings, installs, launcher):
    *first, last = plan(model, **settings)["suggested_commands"]
    assert first == installs and last.startswith(f"{launcher} train ")


def test_a_recipes_command_keeps_the_launch_of_its_script(plan):
    result = plan(THREE_B, config=ROOT / "launch/geoqa.yaml", gpu_memory_gb=80, vllm_gpu_memory_utilization=0.6)
    (command,) = result["suggested_commands"]
    assert command.startswith("torchrun --nproc_per_node 2 ") and command.endswith("--deepspeed zero3")


@pytest.mark.slow
def test_the_suggested_command_trains(plan, tiny_model, tmp_path):
    """Planned for a GPU that is just too small, and run on the CPU."""
    settings = {"dataset_name": write_rows(tmp_path), "output_dir": tmp_path / "run", "max_steps": 1, "bf16": False}
    settings |= {"per_device_train_batch_size": 8}
    settings |= {"max_completion_length": 4, "ranks": 1, "deepspeed": "none", "top_p": 0.9}  # so no vLLM is suggested
    needed = plan(tiny_model(), **settings)
    size = needed["peak_gib"] + needed["reserve_gib"] - needed["optimizer_gib"] / 4
    (command,) = plan(tiny_model(), gpu_memory_gb=size, **settings)["suggested_commands"]
    assert command.startswith("torchrun ") and "--deepspeed zero3" in command
    launcher = [sys.executable, "-m", "torch.distributed.run", *flags(master_port=free_port())]
    with Launch([*launcher, *shlex.split(command)[1:]], tmp_path / "log") as job:
        job.succeed()


@pytest.mark.slow
def test_the_engines_cache_must_hold_its_longest_sequence_and_is_divided_by_key_heads(plan):
    def tokens(devices):
        return plan(THREE_B, use_vllm=True, vllm_tensor_parallel_size=devices)["engine_cache_tokens"]

    assert tokens(2) > 2 * tokens(1) and tokens(4) < 1.1 * tokens(2)  # it has 2 key-value heads
    assert plan(THREE_B, use_vllm=True, vllm_max_model_length=tokens(1))["fits"]
    assert not plan(THREE_B, use_vllm=True, vllm_max_model_length=tokens(1) + 1)["fits"]


def test_with_no_flags_it_plans_the_run_that_train_would_choose(plan):
    full, lora = (
        plan(SEVEN_B, ranks=7, deepspeed="zero3", use_vllm=True),
        plan(THREE_B, use_peft=True, gpu_memory_gb=24),
    )
    assert full["fits"] and lora["fits"] and full["max_tokens_per_micro_batch"] > 4096 + 2048
    assert lora["weights_gib"] < 8  # in 16 bits


def test_a_teacher_and_the_perception_term_take_memory_and_time(plan, tmp_path):
    settings = {"ranks": 4, "deepspeed": "zero3", **ONE_GROUP}
    plain, masked = plan(THREE_B, **settings), plan(THREE_B, perception_coef=0.01, **settings)
    taught = plan(THREE_B, teacher_model_name_or_path=config_folder(THIRTY_TWO_B, tmp_path), **settings)
    assert taught["reference_gib"] == pytest.approx(33.4e9 * 2 / 4 / 2**30, rel=0.02) and plain["reference_gib"] == 0
    assert min(taught["seconds_per_step"], masked["seconds_per_step"]) > plain["seconds_per_step"]
    assert masked["activations_gib"] > plain["activations_gib"]


def test_each_machine_has_its_own_engines(plan):
    settings = {"use_vllm": True, "deepspeed": "zero3", **ONE_GROUP}
    one, two = plan(THREE_B, ranks=7, **settings), plan(THREE_B, ranks=14, machines=2, **settings)
    split = one["recommended_split"]
    assert two["seconds_per_step"] == one["seconds_per_step"]
    assert two["recommended_split"] == pytest.approx(split | {"ranks": 2 * split["ranks"]})
    assert any("15 GPUs are in one machine" in line for line in plan(THREE_B, ranks=14, **settings)["assumptions"])


def test_delta_nets_hold_a_state_and_no_cache(plan, tmp_path):
    from transformers import Qwen3_5Config

    def cache_tokens(kinds, **lengths):
        text = {"layer_types": kinds * 8, "num_hidden_layers": 32}
        Qwen3_5Config(text_config=text).save_pretrained(tmp_path / "model")
        return plan(tmp_path / "model", use_vllm=True, **lengths)["engine_cache_tokens"]

    hybrid = ["linear_attention"] * 3 + ["full_attention"]
    long, short = cache_tokens(hybrid), cache_tokens(hybrid, max_prompt_length=64, max_completion_length=64)
    assert 4 * short < long and 2.5 < long / cache_tokens(["full_attention"] * 4) < 4


def test_a_hybrid_model_does_not_fit_with_more_sequences_than_cache_blocks(plan):
    settings = ZERO3 | {"use_vllm": True, "vllm_mode": "colocate", "max_tokens_per_micro_batch": "auto"}
    assert plan(HYBRID_9B, **settings)["fits"]
    assert not plan(HYBRID_9B, vllm_engine_kwargs='{"max_num_seqs": 512}', **settings)["fits"]
    assert plan(HYBRID_9B, vllm_engine_kwargs='{"max_num_seqs": 512, "enforce_eager": true}', **settings)["fits"]


def test_auto_spends_memory_on_a_large_enough_budget_then_on_sparing_layers_then_on_a_larger_budget(plan):
    def auto(gib, **settings):
        settings |= {"ranks": 7, "deepspeed": "zero3", "use_vllm": True, "gradient_accumulation_steps": 64} | ONE_GROUP
        result = plan(SEVEN_B, max_tokens_per_micro_batch="auto", gpu_memory_gb=gib, **settings)
        assert 0.1 <= result["spare_share"] < 0.15
        return result["max_tokens_per_micro_batch"], result["layers_not_recomputed"], result["seconds_per_step"]

    small, usual, huge = auto(40), auto(80), auto(400)
    assert small[0] < 16384 <= usual[0] < 20000 < huge[0] and 0 == small[1] < usual[1] < huge[1] == 28
    assert auto(80, vllm_gpu_memory_utilization=0.1)[:2] == usual[:2]  # whatever becomes of the engine
    assert auto(80, gradient_checkpointing_kwargs='{"every_n_layers": 2}')[1] == 0  # the user's own choice stands


def words_after(command, word):
    words = shlex.split(command)
    return words[words.index(word) + 1 :]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (THIRTY_TWO_B, {"gpus": 8}),
        (HYBRID_9B, {"gpus": 8, "use_vllm": True, "max_staleness": 4}),
        (SEVEN_B, {"gpus": 6, "machines": 2, "generation_batch_size": 64}),  # which 6 ranks cannot share
        (THREE_B, {"gpus": 1, "use_vllm": True}),  # a dedicated engine, the default, would need a second
        (SEVEN_B, {"gpus": 4, "use_vllm": False}),
        (SEVEN_B, {"gpus": 8, "ranks": 6}),
    ],
)
def test_with_gpus_it_chooses_a_layout_that_fits_them_and_its_command_is_that_layout(plan, model, settings):
    chosen, machines = plan(model, **settings), settings.get("machines", 1)
    assert chosen["fits"] and chosen["gpus"] <= settings["gpus"]
    assert chosen["ranks"] == settings.get("ranks", chosen["ranks"])
    command = chosen["suggested_commands"][-1]
    ranks = int(words_after(command, "--nproc_per_node")[0]) * machines if "torchrun" in command else 1
    again = plan(model, *words_after(command, "train"), ranks=ranks, machines=machines)
    for key in ("ranks", "gpus", "peak_gib", "seconds_per_step", "engine_cache_tokens"):
        assert again[key] == chosen[key], key
    assert ("--use_vllm true" in command.lower()) == settings.get("use_vllm", True)


@pytest.mark.slow
def test_with_too_few_gpus_it_changes_what_is_learned_or_gives_up_but_asks_for_no_more(plan):
    result = plan(SEVEN_B, gpus=1, gpu_memory_gb=16, **ONE_GROUP)
    assert not result["fits"] and result["gpus"] == 1 and "--load_in_4bit" in result["suggested_flags"]
    assert plan(THIRTY_TWO_B, gpus=2, gpu_memory_gb=16)["suggested_flags"] is None


def test_a_remedy_is_the_fastest_layout_of_the_same_gpus_and_not_the_first_that_fits(plan):
    settings = {"ranks": 7, "deepspeed": "zero3", "use_vllm": True, "max_tokens_per_micro_batch": "auto"}
    advised = plan(THIRTY_TWO_B, *plan(THIRTY_TWO_B, **settings)["suggested_flags"], **settings)
    first = plan(THIRTY_TWO_B, **settings | {"deepspeed": "zero3_offload"})
    assert first["fits"] and advised["fits"] and advised["gpus"] == 8
    assert advised["seconds_per_step"] < first["seconds_per_step"] / 2
    assert advised["engine_cache_tokens"] > 10 * first["engine_cache_tokens"]


def test_a_4_bit_7b_model_on_one_24_gb_card_gets_vllm_in_fp8(plan):
    settings = LORA | ONE_GROUP | {"load_in_4bit": True, "gpus": 1, "gpu_memory_gb": 24}
    chosen, without = plan(SEVEN_B, **settings), plan(SEVEN_B, use_vllm=False, **settings)
    assert chosen["fits"] and chosen["suggested_flags"][-2:] == ["--vllm_quantization", "fp8"]
    assert chosen["engine_cache_tokens"] > 16384 and chosen["seconds_per_step"] < without["seconds_per_step"] / 2


def test_a_sync_sends_only_the_adapter_unless_it_must_be_merged(plan):
    settings = LORA | ONE_GROUP | {"use_vllm": True, "dtype": "bfloat16"}  # a short step, since 3 digits are given
    plain, merged = plan(SEVEN_B, **settings), plan(SEVEN_B, use_dora=True, **settings)
    assert merged["seconds_per_step"] - plain["seconds_per_step"] == pytest.approx(1.1, abs=0.1)  # 16.6 GB at 15 GB/s
    assert ["merges the adapter" in " ".join(each["assumptions"]) for each in (plain, merged)] == [False, True]


def test_the_readmes_command_fits_eight_gpus(plan):
    command = (ROOT / "README.md").read_text().replace("\\\n", "").partition("\nvlm-grpo plan ")[2].splitlines()[0]
    result = plan(HYBRID_9B, *shlex.split(command.replace(f"--model_name_or_path {HYBRID_9B}", "")))
    assert result["gpus"] == 8 and result["spare_share"] >= 0.1 and result["layers_not_recomputed"] > 0


def test_the_json_keeps_every_field_of_version_1(plan):
    """The file is what the first release with `plan` printed."""
    stored = json.loads((ROOT / "tests/planning/version_1.json").read_text())
    result = plan(SEVEN_B, ranks=7, use_vllm=True, max_steps=100, **ONE_GROUP)
    assert {name: type(result[name]) for name in stored} == {name: type(value) for name, value in stored.items()}
    for name in ("version", "fits", "resident_gib", "parameters", "ranks", "steps", "checkpoint_gib", "disk_gib"):
        assert result[name] == stored[name], name


@pytest.mark.slow
def test_the_data_gives_the_steps_and_the_prompt_lengths(plan, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = {"ranks": 2, "num_generations": 4, "per_device_train_batch_size": 4, "num_train_epochs": 3}
    limits, seen = plan(folder, **settings), plan(folder, dataset_name=write_rows(tmp_path, repeats=3), **settings)
    assert (limits["steps"], seen["steps"]) == (None, 3 * 12 // 2)
    assert seen["activations_gib"] < limits["activations_gib"] and seen["resident_gib"] == limits["resident_gib"]


def test_the_text_has_every_part_and_nothing_is_left_behind(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, environment = config_folder(SEVEN_B, tmp_path), dict(os.environ)
    words = flags(model_name_or_path=folder, ranks=7, deepspeed="zero3", use_vllm=True, max_steps=900, output_dir="out")
    assert main(["plan", *words, "--bf16", "true", "--report_to", "comet_ml"]) == 0
    text = capsys.readouterr().out
    for part in [
        "weights",
        "gradients",
        "optimiser",
        "reference",
        "activations",
        "engine",
        "cache",
        "step",
        "Assumptions",
    ]:
        assert part in text
    assert "116.1 GB" in text and "The run fits" in text
    assert os.environ == environment and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranks": 0}, "1 or more"),
        ({"ranks": 6, "machines": 4}, "one of: 1, 2, 3, 6."),
        ({"gpus": 0}, "1 or more"),
        ({"gpus": 6, "machines": 4}, "Change --gpus"),
        ({"gpus": 2, "use_cpu": True}, "Drop one"),
        ({"gpus": 2, "ranks": 4}, "Lower --ranks"),
        ({"gpus": 1, "use_vllm": True, "max_staleness": 4}, "a dedicated engine"),
        ({"ranks": 3, "use_vllm": True, "vllm_mode": "colocate", "vllm_tensor_parallel_size": 2}, "does not divide"),
        ({"machines": 0}, "one of: 1."),
        ({"use_vllm": True, "vllm_tensor_parallel_size": 3}, "Use one of: 1, 2"),
        ({"config": ROOT / "launch/trance_sft.yaml"}, "covers only `train`"),
        ({"gpu_memory_gb": "nan"}, "such as 80"),
        ({"ranks": 3, "generation_batch_size": 64}, "--generation_batch_size 72"),
        ({"deepspeed": "zero4"}, "zero3_offload"),
        ({"deepspeed": __file__}, "plain JSON"),
        ({"use_vllm": True, "vllm_enable_sleep_mode": True}, "--vllm_mode colocate"),
        ({"model_name_or_path": ROOT / "tests"}, "config.json"),
        ({"use_peft": True, "lora_target_modules": "nothing"}, "--lora_target_modules"),
        ({"use_vllm": True, "load_in_4bit": True, "use_peft": False}, "exactly one LoRA adapter"),
        (LORA | {"use_vllm": True, "load_in_4bit": True, "use_dora": True}, "DoRA"),
        (LORA | {"use_vllm": True, "vllm_quantization": "fp8", "bf16": False}, "16 bits"),
        (LORA | {"vllm_quantization": "fp8"}, "Add --use_vllm true"),
    ],
)
def test_flags_that_cannot_work_are_refused(settings, message, tiny_model, capsys):
    assert main(["plan", *flags(**{"model_name_or_path": tiny_model()} | settings)]) == 1
    assert message in capsys.readouterr().err


def test_staleness_shortens_the_step_and_the_recommended_split_has_the_rate_that_it_says(plan):
    settings = {"config": ROOT / "launch/trance.yaml", "gpu_memory_gb": H100}
    given = plan(SEVEN_B, **settings)
    split = given["recommended_split"]
    assert split["ranks"] + split["engines"] == 8 and split["speedup"] > 1.5
    changes = {"ranks": split["ranks"], "vllm_data_parallel_size": split["engines"], "max_staleness": 4}
    other = plan(SEVEN_B, **settings, **changes)
    speedup = other["ranks"] / other["seconds_per_step"] / (7 / given["seconds_per_step"])
    assert other["fits"] and speedup == pytest.approx(split["speedup"], rel=0.02)
    assert plan(THREE_B, config=ROOT / "launch/geoqa.yaml")["recommended_split"] is None  # it is colocated


def test_a_rare_video_and_an_unknown_tool_are_not_missed(plan, tiny_model, tmp_path, capsys):
    write_video(tmp_path / "clip.mp4", [tiny.noise_image(seed, (112, 112)) for seed in range(8)], 2)
    rows = [{"problem": "Q", "solution": "1"} | ({"video": "clip.mp4"} if row == 101 else {}) for row in range(300)]
    (tmp_path / "rare.json").write_text(json.dumps(rows))
    assert main(["plan", *flags(model_name_or_path=tiny_model("gemma3"), dataset_name="rare.json")]) == 1
    assert "video" in capsys.readouterr().err
    assert main(["plan", *flags(model_name_or_path=tiny_model(), environment="zom")]) == 1
    assert "'zom'" in capsys.readouterr().err
