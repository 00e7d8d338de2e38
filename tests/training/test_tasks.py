import json
from collections import Counter

import pytest
import torch
from transformers import TrainerCallback

from tests.launching import write_rows
from tests.training.fixtures import history, make_trainer
from vlm_grpo import Task
from vlm_grpo.cli import main
from vlm_grpo.data import PromptStyle
from vlm_grpo.errors import ConfigError
from vlm_grpo.runlog import read_events
from vlm_grpo.sampling.mixture import MixtureSampler
from vlm_grpo.sampling.uniform import UniformSampler


def rows(word, count):
    return [{"problem": f"{word} {number}?", "solution": str(number)} for number in range(count)]


def long(completion_ids, log_extra, **_):
    log_extra("first", [ids[0] for ids in completion_ids])
    return [sum(ids) % 5 for ids in completion_ids]


def odd(completion_ids, **_):
    return [ids[0] % 2 for ids in completion_ids]


class Groups(TrainerCallback):
    def __init__(self):
        self.groups = []

    def on_rollouts(self, *_, groups):
        self.groups += groups


def mixture(sizes=(5, 100), weights=(3, 1)):
    return MixtureSampler({str(size): UniformSampler(size, 0) for size in sizes}, sizes, weights)


def test_rows_come_in_proportion_to_the_weights_in_every_draw_whatever_the_sizes():
    sampler = mixture()
    draws = [sampler.draw(8) for _ in range(50)]
    assert all(sum(row < 5 for row in draw) == 6 for draw in draws)
    assert Counter(sum(draws, [])) == {row: 60 if row < 5 else 1 for row in range(105)}


def test_the_sampler_resumes_after_rows_were_dropped():
    first, second = mixture(), mixture((4, 100))
    first.draw(3)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())), kept=range(1, 105))
    assert [row + 1 for row in second.draw(40) if row >= 4] == [row for row in first.draw(40) if row >= 5]


@pytest.mark.slow
def test_each_task_has_its_prompt_rewards_curves_and_validation_and_a_resume_is_exact(tiny_model, tmp_path):
    def train(name, steps):
        tasks = [
            Task("sums", rows("Sum", 7), weight=3, reward_funcs=[long], style=PromptStyle(None, "Add: {question}")),
            Task("maps", rows("Map", 100)),
        ]
        keywords = {"rollout_func": None, "callbacks": [seen := Groups()], "eval_dataset": {"sums": rows("New", 2)}}
        flags = {"max_steps": steps, "save_strategy": "steps", "save_steps": 2, "resume_from_checkpoint": "auto"}
        flags |= {"log_completions": True, "load_best_model_at_end": False}
        trainer = make_trainer(tiny_model("text"), tmp_path / name, rows=tasks, reward=odd, keywords=keywords, **flags)
        trainer.train()
        return trainer, seen.groups

    train("parts", 2)
    (whole, groups), (resumed, _) = train("whole", 4), train("parts", 4)
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    kinds = Counter((group.example.task, *group.rewards, "Add: Sum" in group.prompt.text) for group in groups)
    assert kinds == {("sums", "long", True): 12, ("maps", "odd", False): 4}
    assert history(whole, "tasks/sums/share") == [0.75] * 4 and history(whole, "tasks/maps/reward") == history(
        whole, "rewards/odd/mean"
    )
    assert {vset.name: (len(vset.examples), *own.scorer.funcs) for vset, own in whole.tasks.validation.items()} == {
        "sums": (2, "long"),
        "maps": (20, "odd"),
    }
    assert len(history(whole, "eval_maps/mean")) == len(history(whole, "eval_sums/mean")) == 3
    firsts = [c.ids[0] if group.example.task == "sums" else None for group in groups[-4:] for c in group.completions]
    assert list(whole._logs["extra"]["first"]) == firsts


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (lambda: [Task("a", rows("A", 2)), Task("a", rows("B", 2))], "its own name"),
        (lambda: [Task("a/b", rows("A", 2))], "its own name"),
        (lambda: [Task("a", rows("A", 2), weight=0)], "above 0"),
        (lambda: [Task("a", rows("A", 2)), rows("B", 2)], "all Tasks"),
    ],
)
def test_tasks_that_cannot_work_are_refused(tiny_model, tmp_path, tasks, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(tiny_model("text"), tmp_path, rows=tasks())


@pytest.mark.slow
def test_train_check_and_plan_read_a_recipes_tasks(tiny_model, tmp_path, capsys):
    (tmp_path / "sums.csv").write_text("ask,want\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(5)))
    (tmp_path / "more.csv").write_text("ask,want\n9 + 9?,18\n")
    (recipe := tmp_path / "recipe.yaml").write_text(f"""
model_name_or_path: {tiny_model()}
output_dir: {tmp_path}/run
max_steps: 1
max_completion_length: 4
num_generations: 2
reward_weights: [1, 0.5]
tasks:
  - name: pictures
    dataset_name: {write_rows(tmp_path)}
  - name: sums
    weight: 3
    dataset_name: {tmp_path}/sums.csv
    eval_dataset_name: {tmp_path}/more.csv
    problem_column: ask
    solution_column: want
    question_template: "Add: {{question}}"
    reward_funcs: count
""")
    assert main(["train", "--config", str(recipe)]) == 0
    said = capsys.readouterr().err
    assert "pictures, 25% of the prompts: accuracy + 0.5 × format" in said and "sums, 75% of the prompts: count" in said
    logged = {name for event in read_events(tmp_path / "run") for name in event.data}
    assert {"tasks/sums/rewards/count/mean", "tasks/pictures/accuracy", "eval_sums/mean"} <= logged
    assert main(["plan", "--config", str(recipe)]) == 0 and "13 rows" in capsys.readouterr().out
    recipe.write_text(recipe.read_text() + "    learning_rate: 1\n")
    assert main(["train", "--config", str(recipe)]) == 1 and "unknown key learning_rate" in capsys.readouterr().err
