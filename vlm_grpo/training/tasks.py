"""The data sets and rewards that a trainer is given. A lone data set is a mixture of one task, named ""."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any

from datasets import IterableDataset

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.data import Examples
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.evaluation import ValidationSet, validation_sets
from vlm_grpo.flags import flags_of
from vlm_grpo.records import Example, Group, ScoredGroup
from vlm_grpo.rewards import RewardFlags, Scorer
from vlm_grpo.rewards.registry import resolve_rewards
from vlm_grpo.runlog.facts import TaskFacts
from vlm_grpo.sampling import CurriculumSettings, FrontierCurriculum, PromptSampler, UniformSampler
from vlm_grpo.sampling.mixture import MixtureSampler
from vlm_grpo.sampling.stream import InOrder, Stream
from vlm_grpo.tasks import Mixture, Task, check_names
from vlm_grpo.tools import Toolbox


@dataclass(eq=False)
class Rewards:
    """Those of one task."""

    funcs: list[Any]  # a reward model is still its name
    weights: Sequence[float] | None
    flags: RewardFlags
    scorer: Scorer = None  # type: ignore[assignment]  # once the reward models are loaded


class Tasks:
    def __init__(self, train: Any, validation: Any, reward_funcs: Any, toolbox: Toolbox, args: VLMGRPOConfig) -> None:
        self.args, self._toolbox, self._reward_funcs = args, toolbox, reward_funcs
        self.given = _as_tasks(train) or [Task("", train)]
        self.rewards = {task.name: self._rewards_of(task) for task in self.given}
        self.sets = {task.name: self._training_rows(task) for task in self.given}
        self.rows = self.sets[""] if "" in self.sets else Mixture(self.sets)  # type: ignore[arg-type]
        self.validation = self.validation_of(validation, args.eval_sampling)
        if (args.eval_on_start or args.eval_strategy != "no") and not self.validation:
            raise ConfigError("eval_strategy and eval_on_start need a validation set. Pass --eval_dataset_name.")

    @property
    def all_rewards(self) -> list[Rewards]:
        return list(dict.fromkeys([*self.rewards.values(), *self.validation.values()]))

    @property
    def datasets(self) -> list[Any]:
        return [rows.dataset for rows in (*self.sets.values(), *(vset.examples for vset in self.validation))]  # type: ignore[union-attr]

    def build_scorers(self, loaded: Sequence[Callable[..., Any]]) -> None:
        """`loaded` is the `funcs` of `all_rewards`, one after another, with each reward model as a function."""
        functions = iter(loaded)
        for rewards in self.all_rewards:
            rewards.scorer = Scorer([next(functions) for _ in rewards.funcs], rewards.weights, rewards.flags)

    def validation_of(self, given: Any, sampling: Any = None) -> dict[ValidationSet, Rewards]:
        """A set named TASK or TASK.SET has that task's prompt and rewards.

        A lone set is named "", and logs `eval_mean`.
        """
        named = given if isinstance(given, Mapping) else {} if given is None else {"": given}
        tasks = _as_tasks(given) or [Task(name, rows) for name, rows in named.items()]
        examples, rewards = {}, []
        for task in tasks:
            like = next((name for name in (task.name, task.name.rpartition(".")[0], "") if name in self.sets), None)
            rows = list(task.examples) if isinstance(task.examples, IterableDataset) else task.examples
            examples[task.name] = self._examples(rows, task.style or (like is not None and self.sets[like].style))
            is_own = like is None or task.reward_funcs is not None
            rewards.append(self._rewards_of(task) if is_own else self.rewards[str(like)])
        args = self.args
        temperature = args.temperature if args.eval_temperature is None else args.eval_temperature
        samples = args.num_generations_eval or (args.num_generations if temperature else 1)
        sets = validation_sets(examples, samples, temperature, args.eval_top_p or args.top_p, sampling)
        return dict(zip(sets, rewards, strict=True))

    def check_references(self) -> None:
        for name, rows in self.sets.items():
            if not isinstance(rows, Stream):
                self.rewards[name].scorer.check_golds(rows)

    def sampler(self) -> PromptSampler:
        samplers = {name: self._sampler(rows) for name, rows in self.sets.items()}
        if "" in samplers:
            return samplers[""]
        return MixtureSampler(samplers, list(map(len, self.sets.values())), [task.weight for task in self.given])  # type: ignore[arg-type]

    def score(
        self, groups: Sequence[Group], score: Callable[..., list[ScoredGroup]], log_extra: Callable[[str, list], None]
    ) -> list[ScoredGroup]:
        """Each task's groups go to `score` with its scorer. They come back, and are logged, in the order given."""
        starts = [0, *accumulate(len(group.completions) for group in groups)]
        scored: dict[int, ScoredGroup] = {}
        extras: dict[str, dict[int, Any]] = {}
        for name, rewards in self.rewards.items():
            if own := [at for at, group in enumerate(groups) if group.example.task == name]:
                logged: dict[str, list[Any]] = {}
                results = score(rewards.scorer, [groups[at] for at in own], logged.__setitem__)
                rewards.scorer.check_rewarded(results)
                scored |= zip(own, results, strict=True)
                places = [place for at in own for place in range(starts[at], starts[at + 1])]
                for column, values in logged.items():
                    extras.setdefault(column, {}).update(zip(places, values, strict=False))
        for column, by_place in extras.items():
            log_extra(column, [by_place.get(place) for place in range(starts[-1])])
        return [scored[at] for at in range(len(groups))]

    def weights_of(self, example: Example) -> Sequence[float]:
        return self.rewards[example.task].scorer.weights

    def facts(self) -> list[TaskFacts]:
        total, scorers = sum(task.weight for task in self.given), (each.scorer for each in self.rewards.values())
        return [
            TaskFacts(
                name=task.name,
                examples=self.sets[task.name],
                share=task.weight / total,
                rewards=dict(zip(scorer.funcs, scorer.weights, strict=True)),
                accuracy_reward=scorer.accuracy_name,
            )
            for task, scorer in zip(self.given, scorers, strict=True)
        ]

    def settings(self) -> dict[str, Any]:
        """What a resume compares of a mixture."""
        own = {
            name: [asdict(self.sets[name].style), list(each.scorer.funcs), each.scorer.weights, dict(task.reward_flags)]
            for task, (name, each) in zip(self.given, self.rewards.items(), strict=True)
            if name
        }
        return {"task_names": list(own), "task_weights": [task.weight for task in self.given], "task_settings": own}

    def _rewards_of(self, task: Task) -> Rewards:
        funcs, weights, flags = task.reward_funcs, task.reward_weights, flags_of(RewardFlags, self.args)
        if funcs is None:
            funcs, weights = self._reward_funcs, weights or self.args.reward_weights
        else:  # the trainer's own name no reward of this task
            flags = replace(flags, accuracy_reward=None, judge_url=flags.judge_url if "judge" in str(funcs) else None)
        funcs, weights = self._toolbox.with_rewards(funcs, weights)
        funcs = resolve_rewards(funcs, weights)
        self._toolbox.check_convention(task.reward_flags.get("box_convention"))
        return Rewards(funcs, weights, replace(flags, **task.reward_flags))

    def _training_rows(self, task: Task) -> Examples | Stream:
        args, rows = self.args, self._toolbox.rows(task.examples, self.args.prompts_per_rollout, self.args.max_steps)
        if rows is None or isinstance(rows, Mapping | str):
            raise ConfigError("train_dataset must be one data set, as load_rows(PATH) gives, or a list of Tasks.")
        if not isinstance(rows, IterableDataset):
            if len(rows) == 0:
                raise DataError(f"The training set {task.name} has no rows.".replace("  ", " "))
            return self._examples(rows, task.style)
        if args.curriculum or task.name:
            raise ConfigError("The curriculum and tasks pick rows by number. Give a Dataset, not an IterableDataset.")
        shuffled = rows.shuffle(seed=args.order_seed) if args.shuffle_dataset else rows
        return Stream(shuffled, args.prompt_style, window=4 * args.prompts_per_rollout)

    def _examples(self, rows: Any, style: Any) -> Examples:
        if isinstance(rows, Examples):
            return Examples(rows.dataset, style or rows.style)
        return Examples(rows, style or self.args.prompt_style)

    def _sampler(self, rows: Examples | Stream) -> PromptSampler:
        args = self.args
        if isinstance(rows, Stream):
            return InOrder()
        if args.curriculum:
            settings = CurriculumSettings.from_dict(args.curriculum_settings or {})  # type: ignore[arg-type]
            return FrontierCurriculum.from_columns(rows.column, args.order_seed, settings)
        multiple_of = args.prompts_per_rollout if args.dataloader_drop_last and "" in self.sets else 1
        return UniformSampler(len(rows), args.order_seed, args.shuffle_dataset, multiple_of)


def _as_tasks(given: Any) -> list[Task]:
    """Empty if it is a data set."""
    tasks = [given] if isinstance(given, Task) else list(given) if isinstance(given, list | tuple) else []
    if not any(isinstance(task, Task) for task in tasks[:1]):
        return []
    if not all(isinstance(task, Task) for task in tasks):
        raise ConfigError("A list of data sets must be all Tasks, as in [Task('charts', rows), Task('maps', more)].")
    check_names([task.name for task in tasks])
    return tasks
