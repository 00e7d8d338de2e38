"""Measure a checkpoint on held-out rows, beside controls that show whether it uses the images, videos and tools.

vlm-grpo eval --model_name_or_path runs/geoqa --dataset_name data/geoqa --reward_funcs math --output_dir runs/geoqa/eval
"""

import argparse
import itertools
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from datasets import Dataset
from tqdm import tqdm

from vlm_grpo.cli.policy import parse_policy_flags
from vlm_grpo.cli.recipes import read_recipes
from vlm_grpo.config.policy import PolicyFlags
from vlm_grpo.config.tasks import named_for_task
from vlm_grpo.data import Examples, load_eval_sets
from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.screening import drop_rows
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation.evaluation import evaluate
from vlm_grpo.evaluation.inherited import INHERITED, Values, layered, refuse_code, trained_flags
from vlm_grpo.evaluation.loading import open_family, open_policy, usable_examples
from vlm_grpo.evaluation.metrics import MarkedGroup
from vlm_grpo.evaluation.results import Results
from vlm_grpo.evaluation.sets import ValidationSet, validation_sets
from vlm_grpo.evaluation.stored import COMPLETIONS, SUMMARY, ControlName, categories
from vlm_grpo.flags import add_flags, at_least, flag, flags_of
from vlm_grpo.rewards import Scorer
from vlm_grpo.terminal import show, tell
from vlm_grpo.tools import Toolbox

SAMPLING_FLAGS = {"n": "num_generations_eval", "temperature": "eval_temperature", "top_p": "eval_top_p"}
# In a recipe these name the training data, the run's own folder, and the model before it was trained.
NOT_FROM_RECIPE = ("dataset_name", "output_dir", "overwrite_output_dir", "model_name_or_path", "model_revision")
CONTROL_FLAGS = ("shuffle_images", "shuffle_frames", "blank_tool_images")


@dataclass
class EvalFlags(PolicyFlags):
    dataset_name: list[str] = flag([], "The sets to score, each as [NAME=]SOURCE. SOURCE@SPLIT chooses a split.")
    eval_dataset_name: list[str] = flag([], "The same as --dataset_name.")
    dataset_train_split: ClassVar[str] = "train"  # type: ignore[misc]  # no flag here
    output_dir: Path = flag(None, "For the summary and every completion (default: the next free eval/N).")
    overwrite_output_dir: bool = flag(False, "Replace an earlier evaluation there.")
    like_run: str | None = flag(
        None, "Ask and grade as this run, checkpoint or export did (default: the model's own run). `none` for no run."
    )
    by: str | None = flag(None, "Also split the accuracy by this column of the data, nested as `a.b`.")
    num_generations_eval: int | None = flag(
        None, "Completions per row (default: 1).", at_least(1), aliases=["num_generations"]
    )
    eval_temperature: float | None = flag(
        None, "Default: 0 (greedy) for one completion, else 1.", aliases=["temperature"]
    )
    eval_top_p: float | None = flag(None, "Default: 1.", aliases=["top_p"])
    eval_sampling: dict | None = flag(None, 'Settings by set, as {"aime": {"n": 16, "temperature": 0.7}}.')
    shuffle_images: bool = flag(True, "Also score each row with another row's images and videos, in a second pass.")
    shuffle_frames: bool = flag(True, "Also score the rows that have videos with their frames out of order.")
    blank_tool_images: bool = flag(True, "Also score the rows in which a tool returned images with those blank.")


@dataclass
class _Given:
    """Where the flags come from. A later one wins."""

    trained: Values
    recipe: Values
    typed: Values

    @property
    def tasks(self) -> list[Values]:
        return layered(self.trained, self.recipe).get("tasks", [])

    def flags(self, task: Values) -> Values:
        values = layered(self.trained, self.recipe, task, self.typed)
        if self.tasks and "judge" not in str(values.get("reward_funcs")):
            values["judge_url"] = None  # it is another task's
        return values

    def for_set(self, name: str) -> EvalFlags:
        """As in training, a set named TASK or TASK.SET has that task's prompt and rewards."""
        task = next((each for each in self.tasks if each["name"] in (name, name.rpartition(".")[0])), {})
        given = layered(self.recipe, task if "tasks" in self.recipe else {}, self.typed)
        refuse_code(self.flags(task), given, "reward_funcs")
        return flags_of(EvalFlags, self.flags(task))


def main(argv: list[str]) -> int:
    args, given = _parse(argv)
    toolbox = Toolbox.of(args)
    family = open_family(args, toolbox)
    flags, examples, scorers = {}, {}, {}
    for name, rows in _load_sets(args, given).items():
        own = flags[name] = given.for_set(name)
        scorer = scorers[name] = Scorer(*toolbox.with_rewards(own.reward_funcs, own.reward_weights), own)
        for each in (scorer.accuracy_only(), scorer):  # no other reward can stand in for the first here
            rows = drop_rows(rows, each.check_golds(Examples(rows), family.box_convention, own.skip_bad_rows).bad)
        examples[name] = usable_examples(rows, family, own)
    sets = _with_sampling(examples, args, given)
    if args.by:
        _check_column(examples, args.by)
    results = Results(args.output_dir, vars(args), args.overwrite_output_dir)
    with open_policy(args, family, examples.values(), args.output_dir, toolbox) as policy:
        for vset in sets:
            scorer, controls = scorers[vset.name], {name: getattr(args, name) for name in CONTROL_FLAGS}
            with tqdm(total=len(vset.examples), desc=vset.name, unit=" rows", delay=2, leave=False) as bar:
                save = partial(_save, results, vset.name, bar)
                result = evaluate(policy, vset, scorer, args.seed, on_groups=save, **controls)
            used = {name: value for name, value in vars(flags[vset.name]).items() if name in INHERITED}
            show(results.add_set(vset, result, used | {"accuracy_reward": scorer.accuracy_name}, args.by))
    tell(f"Summary: {args.output_dir / SUMMARY}\nCompletions: {args.output_dir / COMPLETIONS}")
    return 0


def _save(results: Results, name: str, bar: tqdm, groups: list[MarkedGroup], control: ControlName | None) -> None:
    results.add_groups(name, groups, control)
    if control != bar.postfix:
        bar.n, bar.postfix = 0, control
    bar.update(len(groups))


def _parse(argv: list[str]) -> tuple[EvalFlags, _Given]:
    args, typed = parse_policy_flags(EvalFlags, "vlm-grpo eval", __doc__, argv, NOT_FROM_RECIPE)
    add_flags(parser := argparse.ArgumentParser(), EvalFlags)
    run = args.like_run or args.model_name_or_path
    trained = {} if run == "none" else trained_flags(run, args.model_revision)
    given = _Given(trained, read_recipes(parser, args.config, NOT_FROM_RECIPE), typed)
    if given.trained:
        tasks = ", ".join(task["name"] for task in given.tasks)
        tell(f"The prompt, limits, tools and rewards are those that {run} was trained with, unless a flag is given.")
        if tasks:
            tell(f"To ask a set as one of its tasks ({tasks}), name it TASK=SOURCE.")
    elif args.like_run not in (None, "none"):
        raise ConfigError(f"--like_run {run} has no record of a run. Give a run's --output_dir, checkpoint or export.")
    refuse_code(given.flags({}), layered(given.recipe, typed), "tools", "environment")
    if sources := typed.pop("dataset_name", []) + typed.pop("eval_dataset_name", []):
        typed["eval_dataset_name"] = sources
    args = flags_of(EvalFlags, given.flags({}))
    folders = (Path("eval", str(number)) for number in itertools.count(1))
    args.output_dir = args.output_dir or next(folder for folder in folders if not folder.exists())
    return args, given


def _load_sets(args: EvalFlags, given: _Given) -> dict[str, Dataset]:
    """Sets on the command line take the place of a recipe's, and of its tasks'."""
    sets, meanings = {}, given.trained.get("gold_meanings")
    for task in [] if "eval_dataset_name" in given.typed else given.recipe.get("tasks", []):
        data = flags_of(DataArguments, given.flags(task) | {"dataset_name": []})
        sets.update(named_for_task(load_eval_sets(data, meanings), task))
    if not (sets := sets | load_eval_sets(flags_of(DataArguments, args), meanings)):
        raise ConfigError("No data was given. Pass --dataset_name with a file, a folder or a Hub name.")
    return sets


def _check_column(sets: dict[str, Examples], by: str) -> None:
    def has_values(examples: Examples) -> bool:
        names = [name for name in (by, by.partition(".")[0]) if name in examples.column_names]
        return any(categories({name: value}, by) for name in names for value in examples.column(name))

    lacking = [name for name, examples in sets.items() if not has_values(examples)]
    if len(lacking) == len(sets):
        firsts = (examples[0].columns for examples in sets.values())
        names = dict.fromkeys(name for columns in firsts for name in columns if columns[name] is not None)
        raise ConfigError(f"No row has a value in the column {by}. Give --by one of: {', '.join(names)}.")
    for name in lacking:
        tell(f"{name} has no column {by}, so it is not split.")


def _with_sampling(examples: dict[str, Examples], args: EvalFlags, given: _Given) -> list[ValidationSet]:
    """A flag overrides a recipe's settings by set too."""
    typed = {key for key, name in SAMPLING_FLAGS.items() if name in given.typed}
    by_set = given.typed.get("eval_sampling") or {
        name: {key: own[key] for key in own.keys() - typed} if isinstance(own, dict) else own
        for name, own in (args.eval_sampling or {}).items()
        if name in examples
    }
    n = args.num_generations_eval or 1
    temperature = float(n > 1) if args.eval_temperature is None else args.eval_temperature
    sets = validation_sets(examples, n, temperature, 1.0 if args.eval_top_p is None else args.eval_top_p, by_set)
    if "top_p" in typed and all(vset.top_p < 1 and not vset.temperature for vset in sets):
        raise ConfigError("--top_p has no effect on greedy decoding. Drop it, or pass --temperature.")
    return sets
