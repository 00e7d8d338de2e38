"""On the same episodes, with images of several sizes in the tools' results, our gradient is stock GRPOTrainer's."""

import functools

import pytest

from tests.training.fixtures import assert_close, gradients, history, make_trainer, stock_rows
from tests.training.scripts import look, mixed_turns, save_with_tools, scripted

pytestmark = pytest.mark.slow

FLAGS = {"beta": 0.3, "max_completion_length": 400, "keywords": {"rollout_func": None, "tools": [look]}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: save_with_tools(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def train(saved, tmp_path):
    def run(kind, prepare=lambda trainer: None, **flags):
        flags = FLAGS | {"rows": stock_rows(rows=[0, 2]), "per_device_train_batch_size": 6} | flags
        flags |= {} if flags.get("stock") else {"overwrite_output_dir": True}
        trainer = make_trainer(saved(kind), tmp_path / str("stock" in flags), **flags)
        prepare(trainer)
        with scripted(trainer, mixed_turns(kind)):
            return trainer, gradients(trainer)

    return run


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_shared_split_and_padded(train, kind):
    stock, wanted = train(kind, stock=True)
    assert history(stock, "tools/call_frequency") == pytest.approx([7 / 6])
    for way in ({"max_tokens_per_micro_batch": 1}, {"share_prompt": False}, {}):
        ours, found = train(kind, **way)
        assert_close(found, wanted)
    for key in ("loss", "kl", "entropy", "reward", "completions/mean_length", "num_tokens", "tools/call_frequency"):
        assert history(ours, key) == pytest.approx(history(stock, key), rel=1e-4, abs=1e-6), key
    assert ours.fitting.run.tool_images  # memory is planned for them


def test_a_frozen_tower_runs_once_per_reply_for_all_passes_and_updates(train):
    def freeze(stock):
        stock.model.model.visual.requires_grad_(False)

    def count_calls(ours):
        for model in (ours.model, ours.ref_model):
            model.model.visual.register_forward_hook(lambda *_: calls.append(1))

    calls, flags = [], {"num_iterations": 2, "max_steps": 2}
    found = train("qwen3_vl", count_calls, freeze_vision_tower=True, **flags)[1]
    assert_close(found, train("qwen3_vl", freeze, stock=True, **flags)[1])
    assert len(calls) == 4  # the prompt, and three replies with images


def test_an_episode_at_the_turn_limit_leaves_the_loss_and_stays_in_the_baseline(train):
    def rows(**flags):
        trainer, _ = train("qwen3_vl", max_tool_calling_iterations=1, num_iterations=2, **flags)
        return {row.completion.ids[1]: row for row in trainer.step.updates[0].groups[0]}

    every, finished = rows(), rows(mask_unfinished_episodes=True)
    assert [row.completion.ending for row in every.values()] == ["answer", "turns", "answer"]
    wanted = {member: row.advantage for member, row in every.items() if row.completion.ending == "answer"}
    assert {member: row.advantage for member, row in finished.items()} == wanted
