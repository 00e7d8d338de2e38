"""Each script's own command line, run in this process. Only the model, data, sizes and devices are overridden."""

import json
import random

import pytest
import torch
import yaml

from data_tools import char_count, cluster, convert, first_color, trance, zoom_task
from launch.char_count_reward import last_boxed
from tests import tiny
from tests.engines.vllm.rig import needs_vllm
from tests.evaluation.parrot import parrot
from tests.launch.conftest import command_of
from tests.launching import ROOT, flags, logged, write_held_out, write_rows
from tests.tools.scripted import zoom
from vlm_grpo import cli
from vlm_grpo.cli.trainers import parse_flags
from vlm_grpo.training.build import FLAG_GROUPS

DEVICES = flags(bf16=False)
TWO_STEPS = flags(max_steps=2, eval_steps=2, save_steps=2)
SMALL = flags(max_completion_length=12, gradient_accumulation_steps=1)
ENGINE = [*SMALL, *flags(use_vllm=False)]


@pytest.fixture(autouse=True)
def local_trackers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    wandb = {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONSOLE": "off",
        "X_DISABLE_STATS": "1",
        "X_DISABLE_META": "1",
    }
    mlflow = {"TRACKING_URI": (tmp_path / "mlruns").as_uri(), "ALLOW_FILE_STORE": "true", "DISABLE_TELEMETRY": "true"}
    for prefix, values in {"": folders, "WANDB_": wandb, "MLFLOW_": mlflow}.items():
        for name, value in values.items():
            monkeypatch.setenv(prefix + name, value)


@pytest.fixture
def trance_data(tmp_path):
    import wandb

    rows = []
    for row in range(6):
        names = [f"{row}_{side}.png" for side in range(2)]
        for side, name in enumerate(names):
            tiny.noise_image(2 * row + side, (56, 56)).save(tmp_path / name)
        rows.append({"image": names, "problem": f"change_position of {row}?", "solution": "change_size(0, large)"})
    (tmp_path / "trance.json").write_text(json.dumps(rows))
    trance.main(flags(dataset_name="trance.json", output_dir="data/trance", validation_size=2))
    yield
    wandb.finish()
    wandb.teardown()


def run(script, name, *words):
    for call in script(f"{name}.sh", *words):
        assert cli.main(command_of(call)) == 0


def moved(before, after):
    pairs = zip(tiny.load(before).parameters(), tiny.load(after).parameters(), strict=True)
    return not all(torch.equal(*pair) for pair in pairs)


@pytest.mark.slow
def test_trance_trains_and_validates(script, tiny_model, trance_data, tmp_path):
    run(script, "trance", *flags(model_name_or_path=tiny_model(), report_to="wandb"), *DEVICES, *TWO_STEPS, *ENGINE)
    checkpoint = "runs/trance/checkpoint-2"
    for key in ["loss", "grad_norm", "completions/mean_length", "reward", "reward_std", "kl"]:
        assert len(logged(checkpoint, key)) == 2, key
    assert logged(checkpoint, "rewards/trance/mean") == logged(checkpoint, "rewards/format/mean") == [0, 0]
    assert logged(checkpoint, "learning_rate") == pytest.approx([1e-6, 5e-7])
    assert logged(checkpoint, "eval_trance/rows") == [2, 2]
    assert list(tmp_path.glob("wandb/offline-run-*"))


@pytest.mark.slow
def test_trance_in_two_stages_goes_on_from_the_warm_start(script, tiny_model, trance_data):
    run(script, "trance_two_stage", *flags(model_name_or_path=tiny_model()), *DEVICES, *TWO_STEPS, "--grpo", *ENGINE)
    out = "runs/trance_two_stage"
    before, after = logged(f"{out}/sft/checkpoint-2", "eval_trance_loss")
    assert after < before
    assert logged(f"{out}/grpo/checkpoint-2", "eval_trance/rows") == [2, 2]
    # A random model earns no reward, so the second stage ends with the weights that it was given.
    assert moved(tiny_model(), f"{out}/grpo") and not moved(f"{out}/sft", f"{out}/grpo")


@pytest.mark.slow
@needs_vllm
def test_geoqa_makes_several_updates_per_rollout_with_its_own_engine(script, tiny_model, tmp_path):
    rows, model = write_rows(tmp_path, (1, 1), repeats=1), parrot("qwen2_5_vl", tmp_path, ["<answer>0</answer>", "no"])
    data = flags(model_name_or_path=model, dataset_name=rows, eval_dataset_name=f"geoqa={write_held_out(rows)}")
    run(script, "geoqa", *data, *DEVICES, *TWO_STEPS, *SMALL, *flags(generation_batch_size=10))
    checkpoint = "runs/geoqa/checkpoint-2"
    (math,), (tags,) = (logged(checkpoint, f"rewards/{name}/mean") for name in ("math", "tags"))
    assert math > 0 and logged(checkpoint, "reward") == pytest.approx([0.5 * math + tags])
    assert len(logged(checkpoint, "kl")) == len(logged(checkpoint, "eval_geoqa/mean")) == 2
    assert moved(model, "runs/geoqa")
    assert logged(checkpoint, "rollout/logp_gap")[0] < 1e-4 and list(tmp_path.glob("runs/geoqa/**/*vllm*"))


@pytest.mark.slow
def test_char_count_uses_its_reward_file_and_logs_to_mlflow(script, tmp_path):
    char_count.main(flags(output_dir="data/char_count", train_size=4, validation_size=2, min_length=1, max_length=1))
    model = parrot("qwen3", tmp_path, ["\\boxed{0}", "\\boxed{1}"])
    settings = flags(model_name_or_path=model, generation_batch_size=16, report_to="mlflow")
    run(script, "char_count", *settings, *DEVICES, *TWO_STEPS, *ENGINE)
    checkpoint = "runs/char_count/checkpoint-2"
    assert 0 < logged(checkpoint, "rewards/last_boxed/mean")[0] < 1
    assert len(logged(checkpoint, "eval_char_count/mean")) == len(logged(checkpoint, "rollout/logp_gap")) == 2
    assert logged(checkpoint, "kl") == []
    assert list(tmp_path.glob("mlruns/*/*/metrics/reward"))
    assert moved(model, "runs/char_count")


@pytest.mark.slow
def test_math_curriculum_trains_on_what_the_cluster_tool_writes(script, tmp_path):
    rng = random.Random(0)
    rows = [{"problem": f"What is {rng.random():.3f}?", "solution": str(row % 3)} for row in range(8)]
    (tmp_path / "math.json").write_text(json.dumps(rows))
    (tmp_path / "held_out.json").write_text(
        json.dumps([{"problem": f"What is {n}?", "solution": str(n)} for n in range(2)])
    )
    model = flags(model_name_or_path=parrot("text", tmp_path, ["\\boxed{0}", "\\boxed{1}"]))
    tool = flags(config=ROOT / "launch/math_curriculum.yaml", dataset_name="math.json", clusters=2, use_vllm=False)
    cluster.main([*tool, *model, *flags(output="data/math/clustered.parquet", max_completion_length=12)])
    data = flags(eval_dataset_name=["aime=held_out.json", "math500=held_out.json"], generation_batch_size=64)
    run(script, "math_curriculum", *model, *data, *DEVICES, *TWO_STEPS, *ENGINE)
    checkpoint = tmp_path / "runs/math_curriculum/checkpoint-2"
    assert logged(checkpoint, "curriculum/unsolved_prompts") == [2]  # those whose gold is 2
    for key in ["aime/majority@16", "aime/worst@16", "math500/pass@4"]:
        assert len(logged(checkpoint, f"eval_{key}")) == 2
    assert logged(checkpoint, "eval_math500/pass@16") == []
    assert len(logged(checkpoint, "rollout/kl_penalty")) == 1
    assert json.loads((checkpoint / "trainer_state.json").read_text())["best_model_checkpoint"]
    assert moved(model[1], "runs/math_curriculum")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "row", "replies", "reward"),
    [
        ("grounding", {"problem": "the mug", "solution": [0, 0, 28, 28]}, ["[0, 0, 28, 28]", "[0, 0, 7, 28]"], "iou"),
        ("chartqa", {"question": "How high is it?", "answer": "100"}, ["103", "110"], "relaxed"),
    ],
)
def test_a_task_recipe_trains_on_the_rows_that_the_manual_shows(script, tmp_path, name, row, replies, reward):
    for number in range(6):
        tiny.noise_image(number, (56, 56)).save(tmp_path / f"{number}.png")
    question = next(iter(row))
    rows = [row | {"image": f"{number}.png", question: f"{row[question]} {number}"} for number in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    convert.main(flags(dataset_name="rows.jsonl", validation_size=2, output_dir=f"data/{name}"))
    model = parrot("qwen2_5_vl", tmp_path, [f"<think>a</think><answer>{reply}</answer>" for reply in replies])
    run(script, name, *flags(model_name_or_path=model), *DEVICES, *TWO_STEPS, *ENGINE)
    checkpoint = f"runs/{name}/checkpoint-2"
    assert all(0.25 < mean < 1 for mean in logged(checkpoint, f"rewards/{reward}/mean")[:1])
    assert logged(checkpoint, "rewards/format/mean") == [1, 1] and logged(checkpoint, "grad_norm")[0] > 0
    assert logged(checkpoint, f"eval_{name}/rows") == [2, 2]


@pytest.mark.slow
def test_zoom_trains_on_its_drawn_task(script, tmp_path):
    zoom_task.main(flags(output_dir="data/zoom", train_size=4, validation_size=2, size=256, grid=2, digits=1))
    golds = [json.loads(line)["solution"] for line in (tmp_path / "data/zoom/train.jsonl").open()]
    answers = [f"<think>a</think><answer>{gold}</answer>" for gold in sorted(set(golds))]
    model = parrot("qwen2_5_vl", tmp_path, [*answers, zoom(0, 0, 28, 28), zoom(9, 9, 40, 40), zoom(9, 9, 0, 0)])
    small = flags(max_pixels=56 * 56, max_prompt_length=2000, max_completion_length=400, use_vllm=False)
    run(script, "zoom", *flags(model_name_or_path=model, gradient_accumulation_steps=8), *DEVICES, *TWO_STEPS, *small)
    checkpoint = "runs/zoom/checkpoint-2"
    bonus, accuracy = (sum(logged(checkpoint, f"rewards/{name}/mean")) for name in ("zoom", "accuracy"))
    assert 0 < bonus < accuracy and logged(checkpoint, "grad_norm")[0] > 0
    assert 0 < logged(checkpoint, "tools/failure_frequency")[0] < 1
    assert logged(checkpoint, "eval_zoom/rows") == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "metric"), [("perception", "perception/kl"), ("distillation", "teacher/kl")])
def test_a_methods_recipe_trains_and_validates(script, tmp_path, name, metric):
    """The parrot ignores its images, and is its own teacher."""
    rows, model = write_rows(tmp_path, (1, 1), repeats=1), parrot("qwen2_5_vl", tmp_path, ["<answer>0</answer>", "no"])
    data = flags(model_name_or_path=model, dataset_name=rows, eval_dataset_name=write_held_out(rows), min_pixels=3136)
    own = {"generation_batch_size": 10} if name == "perception" else {"teacher_model_name_or_path": model}
    run(script, name, *data, *DEVICES, *TWO_STEPS, *ENGINE, *flags(**own))
    checkpoint = tmp_path / "runs" / name / "checkpoint-2"
    assert abs(logged(checkpoint, metric)[0]) < 1e-3 and 0 < logged(checkpoint, "eval_mean")[0] < 1


@pytest.mark.slow
def test_video_trains_on_the_drawn_task(script, tmp_path):
    first_color.main(flags(output_dir="clips", train_size=4, validation_size=4, side=56))
    model = parrot("qwen2_5_vl", tmp_path, [f"<think>a</think><answer>{reply}</answer>" for reply in "ABCD"])
    data = flags(model_name_or_path=model, dataset_name="clips", eval_dataset_name="clips")
    run(script, "video", *data, *DEVICES, *TWO_STEPS, *ENGINE)
    checkpoint = "runs/video/checkpoint-2"
    assert 0 < sum(logged(checkpoint, "rewards/accuracy/mean")) < 2 and moved(model, "runs/video")
    assert logged(checkpoint, "eval_clips/rows") == [4, 4]


@pytest.mark.parametrize(
    ("name", "ranks", "rollout", "group", "update", "limits"),
    [
        ("trance", 7, 14, 8, 14, (4096, 512)),
        ("geoqa", 2, 512, 5, 128, (2048, 5500)),
        ("char_count", 1, 128, 8, 16, (128, 128)),
        ("math_curriculum", 4, 128, 8, 8, (2048, 8192)),
    ],
)
def test_a_recipes_own_sizes_are_the_published_ones(name, ranks, rollout, group, update, limits):
    path = ROOT / f"launch/{name}.yaml"
    args = parse_flags("train", FLAG_GROUPS, flags(config=path, bf16=False))[-1]
    completions = args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks
    assert (args.num_generations, completions) == (group, update * group)
    assert yaml.safe_load(path.read_text()).get("generation_batch_size", completions) == rollout * group
    assert (args.max_prompt_length, args.max_completion_length) == limits
    assert args.eval_steps % (rollout // update) == 0 and args.save_steps == args.eval_steps


def test_no_recipe_needs_a_package_that_install_sh_leaves_out():
    recipes = [path for path in (ROOT / "launch").glob("*.yaml") if path.with_suffix(".sh").exists()]
    assert len(recipes) >= 5
    for path in recipes:
        assert not {"attn_implementation", "report_to"} & yaml.safe_load(path.read_text()).keys(), path


def test_the_reward_file_wants_the_last_box_exactly():
    texts = ["\\boxed{2} no, \\boxed{3}", "\\boxed{3} no, \\boxed{2}", "3", "\\boxed{3.0}"]
    assert last_boxed(texts, ["3"] * 4) == [1, 0, 0, 0]
