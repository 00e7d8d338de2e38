"""Two real ranks, under DeepSpeed or DDP, against stock GRPOTrainer on one process."""

import json

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.e2e.sharded_scenarios import COMMON, PARITY, ROWS, reward
from tests.launching import flags, launch, write_rows
from tests.training.fixtures import GROUP, assert_close, fixed_rollouts, history, stock_rows


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A model whose head is its embedding, like Qwen2.5-VL-3B."""
    return tiny.save("qwen2_5_vl", tmp_path_factory.mktemp("tied"), text={"tie_word_embeddings": True})


@pytest.fixture(scope="module")
def scenarios(tiny_model, tied, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    with launch(["-m", "tests.e2e.sharded_scenarios", tiny_model(), tied, folder], folder / "log") as run:
        run.succeed()
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def changes(model, original):
    before = dict(tiny.load(original).named_parameters())
    return {name: (weight - before[name]).detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("name", PARITY)
def test_unequal_ranks_make_stocks_update_in_one_step(scenarios, tied, tmp_path, name):
    folder, ranks = scenarios
    args = GRPOConfig(
        str(tmp_path), per_device_train_batch_size=8 * GROUP, use_cpu=True, logging_steps=1, **COMMON | PARITY[name][1]
    )
    stock = GRPOTrainer(tied, reward, args, stock_rows(rows=ROWS), rollout_func=fixed_rollouts)
    stock.train()
    assert stock.model.lm_head.weight is stock.model.get_input_embeddings().weight
    # A change of weights has fewer exact digits than the gradient that made it, whose norm is compared next.
    assert_close([changes(tiny.load(folder / name), tied)], [changes(stock.model, tied)], 3e-3)
    for result in (rank[name] for rank in ranks):
        assert [line["grad_norm"] for line in result["log"]] == pytest.approx(history(stock, "grad_norm"), rel=1e-4)
        assert result["steps"] == 2


def test_the_policy_and_the_reference_are_partitioned(scenarios):
    assert [rank["budget"]["held"] for rank in scenarios[1]] == [pytest.approx([0.5, 0.5], abs=0.01)] * 2


def test_a_token_budget_evens_out_the_ranks(scenarios):
    first, second = scenarios[1]
    assert second["idle_rank"]["tokens"] < 0.2 * first["idle_rank"]["tokens"]
    assert 0.6 < second["zero2"]["tokens"] / first["zero2"]["tokens"] < 1 / 0.6


def test_a_metric_that_one_rank_logs_is_logged_by_all(scenarios):
    first, second = (rank["budget"]["log"][0] for rank in scenarios[1])
    assert first.keys() == second.keys() and second["seen_by_one_rank"] == 5


@pytest.mark.parametrize("name", ["sampled", "frozen"])
def test_a_frozen_tower_stays_while_the_rest_trains(scenarios, tiny_model, name):
    moved = {name for name, change in changes(tiny.load(scenarios[0] / name), tiny_model()).items() if change.any()}
    assert "lm_head.weight" in moved and not any("visual" in name for name in moved)


def test_a_resume_inside_a_rollout_with_a_frozen_tower_ends_where_the_whole_run_does(scenarios):
    whole, resumed = (tiny.load(scenarios[0] / name).state_dict() for name in ("frozen", "resumed"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_the_transformers_engine_runs_the_sharded_policy(scenarios):
    log = scenarios[1][0]["sampled"]["log"]
    assert [line["rollout/logp_gap"] < 1e-4 for line in log] == [True, True] and log[0]["sampling/rounds"] == 1


def test_non_finite_gradients_on_one_rank_leave_the_weights_and_stop_both(scenarios):
    folder, ranks = scenarios
    assert all("not finite in 3 updates in a row" in rank["non_finite"] for rank in ranks)
    good, last = (tiny.load(folder / "non_finite" / f"checkpoint-{step}").state_dict() for step in (1, 4))
    assert all(torch.equal(good[name], last[name]) for name in good)


def test_a_full_disk_on_one_rank_stops_both_and_keeps_the_last_checkpoint(scenarios):
    folder, ranks = scenarios
    assert all(rank["full"].startswith("CheckpointError: Could not write") for rank in ranks)
    assert [path.name for path in (folder / "full").glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_reward_that_raises_on_one_rank_ends_all_with_one_message(tiny_model, tmp_path):
    (tmp_path / "picky.py").write_text(
        "def picky(solution, **_):\n    return [1 / (int(gold) - 3) for gold in solution]\n"
    )
    settings = flags(
        dataset_name=write_rows(tmp_path), reward_funcs=f"{tmp_path}/picky.py:picky", shuffle_dataset=False
    )
    settings += flags(model_name_or_path=tiny_model(), max_completion_length=4, output_dir=tmp_path / "out")
    with launch(["-m", "vlm_grpo", "train", *settings], tmp_path / "log", config="zero2") as run:
        assert run.wait() != 0 and not run.leftovers()
    assert run.output.count("the reward `picky` raised ZeroDivisionError") == 1, run.output
    assert "error: Row 3 of" in run.output and "vlm_grpo/training" not in run.output
