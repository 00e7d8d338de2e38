import pytest

from tests.training.fixtures import fixed_rollouts, make_trainer
from vlm_grpo.errors import TrainingError

pytestmark = pytest.mark.slow


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(text, reward, is_cut=False, **keywords):
        def same(prompts, trainer):
            ids = trainer.processing_class.encode(text) + trainer.eos_token_ids[: not is_cut]
            return fixed_rollouts(prompts, trainer) | {"completion_ids": [ids] * len(prompts)}

        def accuracy(row, trainer_state, **_):
            return [reward(trainer_state.global_step, at) for at in range(len(row))]

        flags = {"max_steps": 20, "per_device_train_batch_size": 48, "max_completion_length": 40, "learning_rate": 0}
        keywords = {"rollout_func": same, **keywords}
        trainer = make_trainer(tiny_model("text"), tmp_path, reward=accuracy, keywords=keywords, **flags)
        trainer.train()
        return trainer.state.global_step

    return run


@pytest.mark.parametrize(
    ("text", "reward", "is_cut", "cause"),
    [
        ("<answer>1</answer>", 0, False, "never right.*--num_generations"),
        ("<answer>1</answer>", 1, False, "always right.*harder rows"),
        ("<think>Well", 0, True, "always cut off, at max_completion_length=40"),
        ("<think>Well</think>", 0, False, "No answer is found.*--question_template"),
    ],
)
def test_a_run_that_cannot_learn_saves_stops_and_says_why(train, tmp_path, text, reward, is_cut, cause):
    with pytest.raises(TrainingError, match=f"stops at step 16.*{cause}") as raised:
        train(text, lambda *_: reward, is_cut)
    assert str(raised.value).count(text) == 2 and (tmp_path / "checkpoint-16").is_dir()


def test_a_run_that_has_learnt_all_of_its_rows_ends_well(train, capsys):
    assert train("<answer>1</answer>", lambda step, at: float(step > 0 or at > 0)) == 17
    assert "always right" in capsys.readouterr().err


def test_a_loss_of_the_users_own_is_exempt(train):
    assert train("No.", lambda *_: 0, loss_func=lambda batch: -batch.policy_logps) == 20
