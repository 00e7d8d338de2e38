"""Two real ranks, under DeepSpeed or DDP, against stock GRPOTrainer on one process."""

import json

import pytest
import torch
from safetensors.torch import load_file
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.e2e import sharded_scenarios as cases
from tests.e2e.sharded_scenarios import COMMAND_STARTS, COMMON, OTHER_KINDS, PARITY, ROWS, reward
from tests.launching import flags, launch, write_rows
from tests.methods.test_teacher import save_teacher
from tests.training.fixtures import GROUP, assert_close, fixed_rollouts, history, stock_rows
from tests.training.scripts import look, mixed_turns, save_with_tools, scripted
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A model whose head is its embedding, like Qwen2.5-VL-3B."""
    return tiny.save("qwen2_5_vl", tmp_path_factory.mktemp("tied"), text={"tie_word_embeddings": True})


@pytest.fixture(scope="module")
def launched(tiny_model, tied, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for kind in OTHER_KINDS:
        tiny.save(kind, folder / "models" / kind)
    experts = folder / "models" / "qwen3_vl_moe"
    tiny.load(experts).save_pretrained(experts, save_original_format=False)
    save_with_tools("qwen3_vl", folder / "models" / "tools")
    save_teacher(tied, folder / "models" / "teacher")
    cases.video_rows(folder)  # writes the frames, before two ranks could race to
    (folder / "picky.py").write_text(
        "def picky(solution, **_):\n    return [1 / (int(gold) - 3) for gold in solution]\n"
    )
    command = flags(dataset_name=write_rows(folder), reward_funcs=f"{folder}/picky.py:picky", shuffle_dataset=False)
    command += flags(model_name_or_path=tiny_model(), max_completion_length=4, output_dir=folder / "out")
    command += flags(per_device_train_batch_size=8)
    arguments = ["-m", "tests.e2e.sharded_scenarios", tiny_model(), tied, folder, "train", *command]
    with launch(arguments, folder / "log", config="zero2") as run:
        return folder, run.wait(), run.output, run.leftovers()


@pytest.fixture(scope="module")
def scenarios(launched):
    folder, _, output, _ = launched
    assert COMMAND_STARTS in output, output[-12000:]
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def changes(model, original):
    before = dict(tiny.load(original).named_parameters())
    return {name: (weight - before[name]).detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("name", PARITY)
def test_unequal_ranks_make_stocks_update_in_one_step(scenarios, tied, tmp_path, name):
    args = GRPOConfig(
        str(tmp_path), per_device_train_batch_size=8 * GROUP, use_cpu=True, logging_steps=1, **COMMON | PARITY[name][1]
    )
    stock = GRPOTrainer(tied, reward, args, stock_rows(rows=ROWS), rollout_func=fixed_rollouts)
    stock.train()
    assert stock.model.lm_head.weight is stock.model.get_input_embeddings().weight
    assert_same_steps(scenarios, name, stock, tied)
    assert [rank[name]["steps"] for rank in scenarios[1]] == [2, 2]


def assert_same_steps(scenarios, name, alone, original):
    folder, ranks = scenarios
    # A change of weights has fewer exact digits than the gradient that made it, whose norm is compared next.
    assert_close([changes(tiny.load(folder / name), original)], [changes(alone.model, original)], 3e-3)
    for rank in ranks:
        assert [line["grad_norm"] for line in rank[name]["log"]] == pytest.approx(history(alone, "grad_norm"), rel=1e-4)


def test_tool_images_on_one_rank_alone_make_stocks_update(scenarios, tmp_path):
    model, flags = str(scenarios[0] / "models" / "tools"), COMMON | cases.EPISODES
    args = GRPOConfig(str(tmp_path), per_device_train_batch_size=4 * GROUP, use_cpu=True, logging_steps=1, **flags)
    stock = GRPOTrainer(model, reward, args, cases.episode_rows(), tools=[look])
    with scripted(stock, mixed_turns("qwen3_vl")):
        stock.train()
    assert_same_steps(scenarios, "episodes", stock, model)


def test_a_resume_with_unused_episodes_ends_where_the_whole_run_does(scenarios):
    whole, resumed = (tiny.load(scenarios[0] / f"episodes_{name}").state_dict() for name in ("frozen", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_video_on_one_rank_beside_text_or_an_image_makes_the_update_of_padded_rows(scenarios, tmp_path):
    model = str(scenarios[0] / "models" / "tools")
    flags = COMMON | cases.VIDEO | {"per_device_train_batch_size": 2 * GROUP, "share_prompt": False}
    alone = VLMGRPOTrainer(model, reward, VLMGRPOConfig(str(tmp_path), **flags), cases.video_rows(scenarios[0]))
    with scripted(alone, cases.video_turns):
        alone.train()
    assert_same_steps(scenarios, "video", alone, model)


def test_the_policy_and_the_reference_are_partitioned(scenarios):
    assert [rank["budget"]["held"] for rank in scenarios[1]] == [pytest.approx([0.5, 0.5], abs=0.01)] * 2


@pytest.mark.parametrize(
    "name", ["budget", "idle_rank", "sampled", "lora", "frozen", "episodes", "video", *OTHER_KINDS]
)
def test_weights_are_released_and_prefetched_from_the_second_step_on(scenarios, name):
    """With unequal ranks, generation, validation, a frozen tower and LoRA's reference pass between the passes."""
    for result in (rank[name] for rank in scenarios[1]):
        assert result["released"]
        assert result["work"]["hooks"] > 0 and result["work"]["without_prefetch"] == 0


@pytest.mark.parametrize("name", ["lora", *OTHER_KINDS])
def test_leaf_modules_need_fewer_hooks_and_make_the_same_update(scenarios, name):
    folder, ranks = scenarios
    names = name, f"{name}_no_leaves"
    found, wanted = (load_file(next((folder / name).glob("*model.safetensors"))) for name in names)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)  # the second step amplifies the first one's rounding
    ours, theirs = (ranks[0][name] for name in names)
    norms = [[line["grad_norm"] for line in run["log"]] for run in (ours, theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert 2 * ours["work"]["hooks"] < theirs["work"]["hooks"]


def test_a_token_budget_evens_out_the_ranks(scenarios):
    first, second = scenarios[1]
    assert second["idle_rank"]["tokens"] < 0.2 * first["idle_rank"]["tokens"]
    assert 0.6 < second["zero2"]["tokens"] / first["zero2"]["tokens"] < 1 / 0.6


def test_a_metric_that_one_rank_logs_is_logged_by_all(scenarios):
    first, second = (rank["budget"]["log"][0] for rank in scenarios[1])
    assert first.keys() == second.keys() and second["seen_by_one_rank"] == 5


@pytest.mark.parametrize("name", ["sampled", "frozen"])
def test_a_frozen_tower_stays_while_the_rest_trains(scenarios, tiny_model, name):
    trained = tiny.load(scenarios[0] / name)
    before = tiny.load(tiny_model()).to(trained.dtype).state_dict()
    moved = {name for name, weight in trained.state_dict().items() if not torch.equal(weight, before[name])}
    assert "lm_head.weight" in moved and not any("visual" in name for name in moved)


def test_a_bf16_resume_inside_a_rollout_with_a_frozen_tower_ends_where_the_whole_run_does(scenarios):
    whole, resumed = (tiny.load(scenarios[0] / name).state_dict() for name in ("frozen", "resumed"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert scenarios[1][0]["resumed"]["dtype"] == "torch.bfloat16"


def test_the_transformers_engine_runs_the_sharded_policy(scenarios):
    lines = scenarios[1][0]["sampled"]["log"]
    log = [line for line in lines if "grad_norm" in line]
    assert len(lines) == 4  # with a validation after each step
    assert [line["rollout/logp_gap"] < 1e-4 for line in log] == [True, True] and log[0]["sampling/rounds"] == 1


def test_non_finite_gradients_on_one_rank_leave_the_weights_and_stop_both(scenarios):
    folder, ranks = scenarios
    assert all("not finite in 3 updates in a row" in rank["non_finite"] for rank in ranks)
    good, last = (tiny.load(folder / "non_finite" / f"checkpoint-{step}").state_dict() for step in (1, 4))
    assert all(torch.equal(good[name], last[name]) for name in good)


def test_checkpointing_that_zero3_cannot_run_is_refused(scenarios):
    assert all("Remove early_stop" in rank["no_early_stop"] for rank in scenarios[1])


def test_a_full_disk_on_one_rank_stops_both_and_keeps_the_last_checkpoint(scenarios):
    folder, ranks = scenarios
    assert all(rank["full"].startswith("CheckpointError: Could not write") for rank in ranks)
    assert [path.name for path in (folder / "full").glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_reward_that_raises_on_one_rank_ends_all_with_one_message(launched):
    _, status, output, leftovers = launched
    output = output.rpartition(COMMAND_STARTS)[2]
    assert status != 0 and not leftovers
    assert output.count("the reward `picky` raised ZeroDivisionError") == 1, output
    assert "error: Row 3 of" in output and "vlm_grpo/training" not in output


@pytest.mark.parametrize("name", cases.METHODS)
def test_a_teacher_the_perception_term_and_hooks_make_the_update_of_one_process(scenarios, tied, tmp_path, name):
    own = cases.METHODS[name][1] | cases.teacher_for(name, scenarios[0])
    args = VLMGRPOConfig(str(tmp_path), per_device_train_batch_size=8 * GROUP, use_cpu=True, **COMMON | own)
    alone = VLMGRPOTrainer(tied, reward, args, stock_rows(rows=ROWS), rollout_func=fixed_rollouts)
    alone.train()
    assert_close([changes(tiny.load(scenarios[0] / name), tied)], [changes(alone.model, tied)], tolerance=2e-3)


def test_ddp_needs_no_flag_for_weights_that_are_never_used(scenarios):
    assert all(scenarios[1][0][f"ddp_{kind}"]["steps"] == 2 for kind in ("gemma4", "llava_onevision"))


def test_a_loss_that_fails_on_one_rank_is_named_on_both_after_a_save(scenarios):
    assert all("`fails_on_one_rank` failed" in rank["faulty_loss"] for rank in scenarios[1])
    assert (scenarios[0] / "faulty_loss" / "checkpoint-1").is_dir()
