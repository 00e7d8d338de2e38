"""A user's advantage and loss, and a user's subclass."""

import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from trl import GRPOTrainer

from tests.training.fixtures import (
    GROUP,
    distance,
    fixed_rollouts,
    gradients,
    held_out_rows,
    history,
    make_trainer,
)
from tests.training.scripts import look, mixed_turns, save_with_tools, scripted
from vlm_grpo import VLMGRPOTrainer
from vlm_grpo.errors import ConfigError, TrainingError
from vlm_grpo.grpo.loss import dppo
from vlm_grpo.training.overrides import NEVER_CALLED

pytestmark = pytest.mark.slow


def reinforce(batch):
    batch.log("mean_logp", batch.policy_logps)
    return -batch.advantages * batch.policy_logps


def per_token(group):
    advantages = (group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-4)
    return [
        torch.full([len(each.ids)], float(value)) for each, value in zip(group.completions, advantages, strict=True)
    ]


@pytest.fixture
def make(tiny_model, tmp_path):
    def build(kind="text", **flags):
        own = {} if flags.get("stock") else {"overwrite_output_dir": True}
        return make_trainer(tiny_model(kind), tmp_path, **own | flags)

    return build


@pytest.mark.parametrize("flags", [{}, {"loss_type": "grpo", "beta": 0.3, "max_tokens_per_micro_batch": 60}])
def test_reinforce_and_advantages_per_token_give_the_built_in_gradient(make, flags):
    [wanted] = gradients(make("qwen2_vl", **flags))
    trainer = make("qwen2_vl", keywords={"loss_func": reinforce}, advantage_func=f"{__file__}:per_token", **flags)
    assert distance(gradients(trainer)[0], wanted) < 1e-5
    assert -9 < history(trainer, "mean_logp")[0] < -3


def test_dppo_is_reinforce_on_policy_and_drops_tokens_that_have_moved(make):
    assert distance(gradients(make(loss_func="dppo"))[0], gradients(make())[0]) < 1e-5
    policy, engine = torch.tensor([0.6, 0.8, 0.8, 0.2, 0.2]), torch.full([5], 0.5)
    advantages = torch.tensor([1.0, 1.0, -1.0, 1.0, -1.0])
    batch = SimpleNamespace(policy_logps=policy.log(), rollout_logps=engine.log(), advantages=advantages, log=print)
    assert dppo(batch).tolist() == pytest.approx([-1.2, 0, 1.6, -0.4, 0])


def test_hooks_see_only_the_tokens_that_the_model_wrote_in_an_episode(tmp_path):
    seen, folder = [], save_with_tools("qwen3_vl", tmp_path / "model")

    def watching(batch):
        written = [
            (token, n) for n, row in enumerate(batch.trajectories) for t in row.completion.turns for token in t.ids
        ]
        assert list(zip(batch.token_ids.tolist(), batch.completion_index.tolist(), strict=True)) == written
        seen.extend(row.completion.replies for row in batch.trajectories)
        return reinforce(batch)

    def gradient(name, **hooks):
        keywords = {"rollout_func": None, "tools": [look], **hooks}
        trainer = make_trainer(folder, tmp_path / name, keywords=keywords, max_completion_length=400)
        with scripted(trainer, mixed_turns("qwen3_vl")):
            return gradients(trainer)[0]

    assert distance(gradient("hooks", loss_func=watching, advantage_func=per_token), gradient("built_in")) < 1e-5
    assert any(seen)


def test_a_users_loss_also_sees_groups_with_equal_rewards(make):
    rows = []

    def likelihood(batch):
        rows.extend(batch.trajectories)
        return -batch.policy_logps

    [gradient] = gradients(make(reward=lambda row, **_: [1.0] * len(row), keywords={"loss_func": likelihood}))
    assert len(rows) == 4 * GROUP and all(tensor.any() for name, tensor in gradient.items() if "mlp" in name)


def test_a_teacher_that_is_asked_inside_the_loss_gives_its_own_log_probs(make, tiny_model):
    from trl.trainer.utils import add_fused_lm_head

    from tests import tiny

    add_fused_lm_head(teacher := tiny.load(tiny_model("text")), temperature=0.7)
    teacher.lm_head.weight.data *= 3

    def asking(batch):
        row = batch.trajectories[0]
        ids, length = torch.tensor([row.prompt.ids + row.completion.ids]), len(row.completion.ids)
        asked = trainer._get_per_token_logps_and_entropies(teacher, ids, torch.ones_like(ids), length)[0][0]
        wanted = (teacher(ids).logits[0, -length - 1 : -1] / 0.7).log_softmax(-1).gather(1, ids[0, -length:, None])
        torch.testing.assert_close(asked, wanted[:, 0], atol=1e-4, rtol=1e-4)
        return reinforce(batch)

    trainer = make(keywords={"loss_func": asking})
    trainer.train()
    assert history(trainer, "mean_logp")


@pytest.mark.parametrize(
    ("hook", "faulty", "message"),
    [
        ("loss_func", lambda batch: reinforce(batch).mean(), r"gave shape \[\]. Give a tensor of one loss per token"),
        ("loss_func", lambda batch: reinforce(batch) * torch.nan, "gave NaN"),
        ("loss_func", lambda batch: batch.advantages, "has no gradient"),
        ("loss_func", lambda batch: batch.ref_logps - 1, "TypeError"),
        ("advantage_func", lambda group: group.rewards[1:], "gave 2 advantages for 3 completions"),
        ("advantage_func", lambda group: [torch.ones(99)] * 3, r"gave shape \[99\]"),
        ("advantage_func", lambda group: group.rewards * torch.nan, "gave NaN"),
    ],
)
def test_a_faulty_hook_is_named_and_costs_no_step_and_no_row(tiny_model, tmp_path, hook, faulty, message):
    def mine(given):
        is_faulty = is_broken and trainer.state.global_step == 1
        return (faulty if is_faulty else reinforce if hook == "loss_func" else per_token)(given)

    flags = {"max_steps": 3, "per_device_train_batch_size": GROUP, "resume_from_checkpoint": "auto", "save_steps": 9}
    weights = []
    for name, is_broken in [("parts", True), ("parts", False), ("whole", False)]:
        trainer = make_trainer(tiny_model("text"), tmp_path / name, keywords={hook: mine}, **flags)
        if is_broken:
            with pytest.raises(TrainingError, match=f"(?s)The {hook} `mine` failed.*{message}.*Step 1 is saved"):
                trainer.train()
        else:
            trainer.train()
            weights.append(list(trainer.model.parameters()))
    assert all(map(torch.equal, *weights))


def test_a_hook_that_does_not_exist_is_refused_at_start_up(make):
    with pytest.raises(ConfigError, match="Use one of grpo, maxrl, or file.py:function"):
        make(advantage_func="rloo")
    with pytest.raises(ConfigError, match="has no function 'missing'"):
        make(loss_func=f"{__file__}:missing")


@pytest.mark.parametrize("name", ["_compute_loss", "_generate_and_score_completions", "_calculate_rewards"])
def test_a_subclass_that_overrides_what_is_never_called_is_refused(name):
    with pytest.raises(ConfigError, match=f"Mine overrides {name}, .* Use .*(loss_func|reward_funcs)"):
        type("Mine", (VLMGRPOTrainer,), {name: lambda *_: None})("unused")


def test_every_method_of_trl_is_either_called_or_listed(make):
    called, listed = set(), set(" ".join(NEVER_CALLED.values()).split())

    def logging(completion_ids, log_metric, log_extra, **_):
        log_metric("one", 1.0)
        log_extra("ones", [1] * len(completion_ids))
        return list(map(len, completion_ids))

    def note(frame, event, _):
        if event == "call" and isinstance(frame.f_locals.get("self"), VLMGRPOTrainer):
            called.add(frame.f_code.co_name)

    flags = {"save_strategy": "steps", "eval_strategy": "steps", "eval_steps": 1, "reward": logging}
    trainer = make(keywords={"eval_dataset": held_out_rows(False, [0]), "rollout_func": None}, **flags)
    sys.setprofile(note)
    try:
        trainer.train()
    finally:
        sys.setprofile(None)
    methods = {name for name, value in vars(GRPOTrainer).items() if inspect.isroutine(value)}
    methods -= {"__init__", "_load_optimizer_and_scheduler"}  # before the run, and in a resume
    assert methods - called == methods & listed - {"get_train_dataloader"}  # whose batches are empty


@pytest.mark.parametrize("flags", [{"loss_type": "grpo", "beta": 0.3, "entropy_coef": 0.1}, {"loss_type": "vespo"}])
def test_equal_completions_are_computed_once_and_the_gradient_stays(make, flags):
    def few_answers(prompts, trainer):
        output = fixed_rollouts(prompts, trainer)
        return output | {
            "completion_ids": [output["completion_ids"][at - at % 12 + at % 2] for at in range(len(prompts))]
        }

    def noisy(completion_ids, **_):  # equal completions need not have equal rewards
        return [at % 5 for at in range(len(completion_ids))]

    flags |= {"num_generations": 12, "per_device_train_batch_size": 48, "num_iterations": 2, "max_steps": 2}
    stock, ours = (
        make("qwen2_vl", keywords={"rollout_func": few_answers}, reward=noisy, stock=stock, **flags)
        for stock in (True, False)
    )
    assert max(map(distance, gradients(ours), gradients(stock))) < 1e-5
    prompts = sum(len(ours.family.encode(ours.tasks.rows[row]).ids) for row in range(4))
    assert ours.meter.tokens["policy"] <= prompts + 4 * 2 * 12
    assert history(ours, "entropy") == pytest.approx(history(stock, "entropy"), rel=1e-4)
