"""The data sets and rewards that a trainer is given. A lone data set is a mixture of one task, named ""."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from datasets import IterableDataset

from vlm_grpo.config.defaults import Saved, choose_validation
from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.data import Examples
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.evaluation.sets import ValidationSet, validation_sets
from vlm_grpo.flags import flags_of
from vlm_grpo.records import Example, Group, ScoredGroup
from vlm_grpo.rewards import RewardFlags, Scorer
from vlm_grpo.rewards.registry import resolve_rewards
from vlm_grpo.runlog.facts import TaskFacts
from vlm_grpo.sampling.curriculum import CurriculumSettings, FrontierCurriculum
from vlm_grpo.sampling.mixture import MixtureSampler
from vlm_grpo.sampling.pass_rate import PassRateSampler
from vlm_grpo.sampling.sampler import PromptSampler
from vlm_grpo.sampling.stream import InOrder, Stream
from vlm_grpo.sampling.uniform import UniformSampler
from vlm_grpo.tasks import Mixture, Task, check_names
from vlm_grpo.tools import Toolbox
from vlm_grpo.tools.loading import OFF, listed
from vlm_grpo.training.held_out import held_out, without_leaks


@dataclass(eq=False)
class Rewards:
    """Those of one task."""

    funcs: list[Any]  # a reward model is still its name
    weights: Sequence[float] | None
    flags: RewardFlags

    @cached_property
    def scorer(self) -> Scorer:
        """Only once the reward models are loaded."""
        return Scorer(self.funcs, self.weights, self.flags)


class Tasks:
    def __init__(self, train: Any, reward_funcs: Any, toolbox: Toolbox, args: VLMGRPOConfig, has_teacher: bool) -> None:
        self.args, self._toolbox, self._reward_funcs, self._has_teacher = args, toolbox, reward_funcs, has_teacher
        self.given = _as_tasks(train) or [Task("", train)]
        self.rewards = {task.name: self._rewards_of(task) for task in self.given}
        self.sets = {task.name: self._training_rows(task) for task in self.given}
        self.validation: dict[ValidationSet, Rewards] = {}
        self._golds: dict[str, list[str]] = {}  # by task, how its reference answers are graded
        self._held_out: dict[str, dict[str, Any]] = {}  # by task, which rows were held out

    def hold_out(self, given: Any, saved: Saved, ranks: Ranks, by_default: bool) -> None:
        """Settle the validation sets: those `given`, and rows of each task that has none. No task trains on them."""
        args, tasks = self.args, _validation_tasks(given)
        served = {self._task_of(task.name) for task in tasks}
        for name, rows in self.sets.items():
            can_grade = bool(self.rewards[name].funcs) or rows[0].solution is not None
            is_wanted = by_default and can_grade and name not in served
            if split := held_out(rows, args, saved, name, is_wanted, ranks):
                self._held_out[name] = split.record
                tasks.append(Task(name or "held_out" * bool(tasks), split.validation))
                self.sets[name] = split.training
        sets = {task.name: self._examples(task.examples, None).dataset for task in tasks}
        self.sets = {name: without_leaks(rows, sets, ranks) for name, rows in self.sets.items()}
        count = len(self.rows) if isinstance(self.rows, Sized) else None
        choose_validation(args, count, sum(map(len, sets.values())), saved)
        if (args.eval_on_start or args.eval_strategy != "no") and not tasks:
            raise ConfigError("There are no rows to validate on. Pass --validation_size or --eval_dataset_name.")
        self.validation = self.validation_of(tasks, args.eval_sampling)

    @property
    def rows(self) -> Examples | Stream | Mixture:
        return self.sets[""] if "" in self.sets else Mixture(self.sets)  # type: ignore[arg-type]

    @property
    def all_rewards(self) -> list[Rewards]:
        return list(dict.fromkeys([*self.rewards.values(), *self.validation.values()]))

    @property
    def datasets(self) -> list[Any]:
        return [rows.dataset for rows in (*self.sets.values(), *(vset.examples for vset in self.validation))]

    def adopt_rewards(self, loaded: Sequence[Callable[..., Any]]) -> None:
        """`loaded` is the `funcs` of `all_rewards`, one after another, with each reward model as a function."""
        functions = iter(loaded)
        for rewards in self.all_rewards:
            rewards.funcs = [next(functions) for _ in rewards.funcs]
        if self.args.curriculum or self.args.pass_rate_sampling:
            for rewards in self.rewards.values():
                rewards.scorer.accuracy_only()  # refuses rewards of which none says what is right
        has_accuracy = any(rewards.scorer.accuracy_name for rewards in self.validation.values())
        if self.args.chosen.get("metric_for_best_model") == "eval_mean" and not has_accuracy:
            self.args.set_chosen("metric_for_best_model", "eval_reward")

    def validation_of(self, given: Any, sampling: Any = None) -> dict[ValidationSet, Rewards]:
        """A set named TASK or TASK.SET has that task's prompt and rewards.

        A lone set is named "", and logs `eval_mean`.
        """
        examples, rewards = {}, []
        for task in _validation_tasks(given):
            like = self._task_of(task.name)
            trained = None if like is None else self.sets[like]
            examples[task.name] = self._examples(task.examples, task.style or (trained and trained.style), trained)
            own = self._rewards_of(task) if like is None or task.reward_funcs is not None else self.rewards[like]
            rewards.append(own if own.funcs else self._rewards_of(replace(task, reward_funcs=["accuracy"])))
        args = self.args
        temperature = args.temperature if args.eval_temperature is None else args.eval_temperature
        samples = args.num_generations_eval or (args.num_generations if temperature else 1)
        sets = validation_sets(examples, samples, temperature, args.eval_top_p or args.top_p, sampling)
        return dict(zip(sets, rewards, strict=True))

    def check_references(self, box_convention: str | None) -> None:
        for name, rows in self.sets.items():
            if not isinstance(rows, Stream):
                self._golds[name] = self.rewards[name].scorer.check_golds(rows, box_convention).summary()
        for vset, rewards in self.validation.items():
            rewards.scorer.check_golds(vset.examples, box_convention)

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
                golds=self._golds.get(task.name, ()),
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
        return {
            "held_out_rows": self._held_out,
            "task_names": list(own),
            "task_weights": [task.weight for task in self.given],
            "task_settings": own,
        }

    def _task_of(self, validation_set: str) -> str | None:
        names = validation_set, validation_set.rpartition(".")[0], ""
        return next((name for name in names if name in self.sets), None)

    def _rewards_of(self, task: Task) -> Rewards:
        funcs, weights, flags = task.reward_funcs, task.reward_weights, flags_of(RewardFlags, self.args)
        if funcs is None:
            funcs, weights = self._reward_funcs, weights or self.args.reward_weights
        else:  # the trainer's own name no reward of this task
            flags = replace(flags, accuracy_reward=None, judge_url=flags.judge_url if "judge" in str(funcs) else None)
        funcs, weights = self._toolbox.with_rewards(funcs, weights)
        if listed(funcs) not in ([], [OFF]):
            funcs = resolve_rewards(funcs, weights)
        elif self._has_teacher and not self.args.dynamic_sampling_rounds:
            funcs, weights = [], None
        else:
            raise ConfigError(
                "No reward was given. Pass reward_funcs, for instance `accuracy format`. Only a run with a teacher, "
                "and without dynamic sampling, needs none."
            )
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
        if args.curriculum or args.pass_rate_sampling or task.name:
            raise ConfigError("Tasks and samplers pick rows by number. Give a Dataset, not an IterableDataset.")
        shuffled = rows.shuffle(seed=args.order_seed) if args.shuffle_dataset else rows
        return Stream(shuffled, args.prompt_style, window=4 * args.prompts_per_rollout)

    def _examples(self, rows: Any, style: Any, trained: Examples | Stream | None = None) -> Examples:
        if isinstance(rows, Examples):
            rows, style = rows.dataset, style or rows.style
        return Examples(rows, style or self.args.prompt_style, trained if isinstance(trained, Examples) else None)

    def _sampler(self, rows: Examples | Stream) -> PromptSampler:
        args = self.args
        if isinstance(rows, Stream):
            return InOrder()
        if args.curriculum:
            settings = CurriculumSettings.from_dict(args.curriculum_settings or {})  # type: ignore[arg-type]
            return FrontierCurriculum.from_columns(rows.column, args.order_seed, settings)
        if args.pass_rate_sampling:
            return PassRateSampler(len(rows), args.order_seed, args.num_generations)
        multiple_of = args.prompts_per_rollout if args.dataloader_drop_last and "" in self.sets else 1
        return UniformSampler(len(rows), args.order_seed, args.shuffle_dataset, multiple_of)


def _validation_tasks(given: Any) -> list[Task]:
    is_tasks = isinstance(given, list | tuple | Task) and (not given or isinstance(listed(given)[0], Task))
    named = given if isinstance(given, Mapping) else {} if given is None else {"": given}
    tasks = listed(given) if is_tasks else [Task(name, rows) for name, rows in named.items()]
    return [replace(t, examples=list(t.examples)) if isinstance(t.examples, IterableDataset) else t for t in tasks]


def _as_tasks(given: Any) -> list[Task]:
    """Empty if it is a data set."""
    tasks = [given] if isinstance(given, Task) else list(given) if isinstance(given, list | tuple) else []
    if not any(isinstance(task, Task) for task in tasks[:1]):
        return []
    if not all(isinstance(task, Task) for task in tasks):
        raise ConfigError("A list of data sets must be all Tasks, as in [Task('charts', rows), Task('maps', more)].")
    check_names([task.name for task in tasks])
    return tasks
