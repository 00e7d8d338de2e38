"""Measure a checkpoint on held-out rows, beside controls that show whether it uses the images, videos and tools.

vlm-grpo eval --model_name_or_path runs/geoqa --dataset_name data/geoqa --reward_funcs math --output_dir runs/geoqa/eval
"""

import itertools
import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from tqdm import tqdm

from vlm_grpo.cli.output import show
from vlm_grpo.cli.policy import parse_policy_flags
from vlm_grpo.config.policy import PolicyFlags
from vlm_grpo.data import Examples, load_eval_sets
from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.media_counts import most_videos
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation import ValidationSet, evaluate, validation_sets
from vlm_grpo.evaluation.loading import open_family, open_policy, usable_examples
from vlm_grpo.evaluation.results import Results
from vlm_grpo.evaluation.stored import COMPLETIONS, SUMMARY, Control, categories
from vlm_grpo.flags import at_least, flag, flags_of
from vlm_grpo.records import ScoredGroup
from vlm_grpo.rewards import Scorer
from vlm_grpo.runlog import has_run, read_events
from vlm_grpo.runlog.settings import shareable
from vlm_grpo.terminal import printable
from vlm_grpo.tools import Toolbox

SAMPLING_FLAGS = {"n": "num_generations_eval", "temperature": "eval_temperature", "top_p": "eval_top_p"}
# In a recipe these name the training data, the run's own folder, and the model before it was trained.
NOT_FROM_RECIPE = ("dataset_name", "output_dir", "overwrite_output_dir", "model_name_or_path", "model_revision")
PROMPT_FLAGS = ("system_prompt", "question_template", "chat_template_kwargs")
VIDEO_FLAGS = ("video_fps", "max_frames", "video_total_pixels", "frame_list_fps")
TOOL_FLAGS = ("tool_call_format", "zoom_pixels")
CONTROL_FLAGS = ("shuffle_images", "shuffle_frames", "blank_tool_images")

logger = logging.getLogger(__name__)


@dataclass
class EvalFlags(PolicyFlags):
    dataset_name: list[str] = flag([], "The sets to score, each as [NAME=]SOURCE. SOURCE@SPLIT chooses a split.")
    eval_dataset_name: list[str] = flag([], "The same as --dataset_name.")
    dataset_train_split: ClassVar[str] = "train"  # type: ignore[misc]  # no flag here
    output_dir: Path = flag(None, "For the summary and every completion (default: the next free eval/N).")
    overwrite_output_dir: bool = flag(False, "Replace an earlier evaluation there.")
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
    recipe_sampling: dict = field(default_factory=dict)  # a recipe's eval_sampling, less what flags override


def main(argv: list[str]) -> int:
    args = _parse(argv)
    toolbox = Toolbox.of(args)
    scorer = Scorer(*toolbox.with_rewards(args.reward_funcs, args.reward_weights), args)
    family = open_family(args, toolbox)
    datasets = load_eval_sets(flags_of(DataArguments, args))
    examples = {name: usable_examples(rows, family, args) for name, rows in datasets.items()}
    sets = _with_sampling(examples, args)
    has_options = any("choices" in rows.column_names for rows in datasets.values())
    _warn_of_another_prompt(args, toolbox.names, has_options, has_videos=most_videos(datasets) > 0)
    for rows in examples.values():
        scorer.accuracy_only().check_golds(rows)  # no other reward can stand in for it here
        scorer.check_golds(rows)
    if args.by:
        _check_column(examples, args.by)
    results = Results(args.output_dir, vars(args), args.overwrite_output_dir)
    with open_policy(args, family, examples.values(), args.output_dir, toolbox) as policy:
        for vset in sets:
            with tqdm(total=len(vset.examples), desc=vset.name, unit=" rows", delay=2, leave=False) as bar:
                saver, controls = _Saver(results, vset.name, bar), {name: getattr(args, name) for name in CONTROL_FLAGS}
                result = evaluate(
                    policy, vset, scorer, args.seed, on_groups=saver.save, on_control=saver.begin, **controls
                )
            show(results.add_set(vset, result, args.by))
    files = f"Summary: {args.output_dir / SUMMARY}\nCompletions: {args.output_dir / COMPLETIONS}"
    print(printable(files), file=sys.stderr)
    return 0


@dataclass
class _Saver:
    results: Results
    name: str
    bar: tqdm
    control: Control | None = None  # the one that is running

    def begin(self, control: Control, rows: int) -> None:
        self.control = control
        self.bar.total += rows

    def save(self, groups: list[ScoredGroup], _: bool) -> None:
        self.results.add_groups(self.name, groups, self.control)
        self.bar.update(len(groups))


def _parse(argv: list[str]) -> EvalFlags:
    args, typed = parse_policy_flags(EvalFlags, "vlm-grpo eval", __doc__, argv, NOT_FROM_RECIPE)
    if args.dataset_name:
        args.eval_dataset_name, args.dataset_name = args.dataset_name + typed.get("eval_dataset_name", []), []
    if not args.eval_dataset_name:
        raise ConfigError("No data was given. Pass --dataset_name with a file, a folder or a Hub name.")
    # A flag overrides a recipe's settings by set too.
    by_set, args.eval_sampling = args.eval_sampling or {}, typed.get("eval_sampling")
    given = {key for key, flag in SAMPLING_FLAGS.items() if flag in typed}
    args.recipe_sampling = {
        name: {key: own[key] for key in own.keys() - given} if isinstance(own, dict) else own
        for name, own in by_set.items()
    }
    folders = (Path("eval", str(number)) for number in itertools.count(1))
    args.output_dir = args.output_dir or next(folder for folder in folders if not folder.exists())
    return args


def _warn_of_another_prompt(args: EvalFlags, tools: list[str], has_options: bool, has_videos: bool) -> None:
    """A model that is asked in other words than in training may score far lower, and training would be blamed."""
    folder = Path(args.model_name_or_path)
    run = folder.parent if folder.name == "adapter" or folder.name.startswith("checkpoint-") else folder
    starts = [event.data for event in read_events(run) if event.kind == "start"] if has_run(run) else []
    trained = {"show_options": False} | starts[-1]["config"] if starts else {}  # the first release showed none
    for name in (*PROMPT_FLAGS, *["show_options"] * has_options, *VIDEO_FLAGS * has_videos, *TOOL_FLAGS * bool(tools)):
        if name in trained and trained[name] != shareable(getattr(args, name)):
            logger.warning(
                printable(
                    f"{run} was trained with {name}={trained[name]!r:.200}, and is evaluated with "
                    f"{getattr(args, name)!r:.200}. To ask as in training, pass --{name}, or the run's --config."
                )
            )
    if set(trained.get("tool_names", tools)) != set(tools):
        before, now = (", ".join(names) or "none" for names in (trained["tool_names"], tools))
        logger.warning(
            printable(
                f"{run} was trained with other tools ({before}) than it is evaluated with ({now}). To ask as in "
                "training, pass its --tools and --environment, or the run's --config."
            )
        )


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
        logger.warning(printable(f"{name} has no column {by}, so it is not split."))


def _with_sampling(examples: dict[str, Examples], args: EvalFlags) -> list[ValidationSet]:
    by_set = args.eval_sampling or {name: own for name, own in args.recipe_sampling.items() if name in examples}
    n = args.num_generations_eval or 1
    temperature = float(n > 1) if args.eval_temperature is None else args.eval_temperature
    sets = validation_sets(examples, n, temperature, 1.0 if args.eval_top_p is None else args.eval_top_p, by_set)
    for name in (vset.name for vset in sets if vset.top_p < 1 and not vset.temperature):
        logger.warning(f"top_p has no effect on {name}, which is decoded greedily. To sample, pass --temperature.")
    return sets
