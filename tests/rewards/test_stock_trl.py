from functools import partial

import pytest

from vlm_grpo.rewards import accuracy_reward, format_reward, overlong_reward


@pytest.mark.parametrize(
    "prompt", ["What is 1+1?", [{"role": "user", "content": "What is 1+1?"}]], ids=["plain", "chat"]
)
def test_the_rewards_work_in_trls_own_trainer(tiny_model, tmp_path, prompt):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def write_answers(prompts, trainer):
        """A random model writes no tags, so these stand in for what it samples."""
        encode = trainer.processing_class.encode
        texts = ["<think>a</think><answer>√4</answer>", "<answer>3</answer>"]
        ids = [encode(text) for text in texts]
        return {"prompt_ids": [encode("What is 1+1?")] * 2, "completion_ids": ids, "logprobs": None}

    args = GRPOConfig(
        output_dir=tmp_path,
        max_steps=1,
        per_device_train_batch_size=2,
        num_generations=2,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
    )
    funcs = [accuracy_reward, format_reward, partial(overlong_reward, max_completion_length=2)]
    rows = Dataset.from_list([{"prompt": prompt, "solution": "2"}])
    trainer = GRPOTrainer(tiny_model("text"), funcs, args, rows, rollout_func=write_answers)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert [logged[f"rewards/{name}/mean"] for name in ("accuracy", "format", "overlong")] == [0.5, 0.5, -1]
    assert (logged["grading/accuracy/share_math"], logged["grading/accuracy/timeouts"]) == (1, 0)
