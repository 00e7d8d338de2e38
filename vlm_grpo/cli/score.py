"""Grade rows that have `completion`, `solution` and any other columns.

It prints {"id": ..., "reward": number or null} for each row, in order, and a summary on standard error.
"""

import json
import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.config.policy import RecipeFlag
from vlm_grpo.data.files.formats import read_file
from vlm_grpo.data.layouts import names
from vlm_grpo.data.layouts.answers import choice_golds, read_answers
from vlm_grpo.data.layouts.choice_golds import GOLD_FORMATS, GoldFormat
from vlm_grpo.data.layouts.columns import ColumnFlags, find_roles
from vlm_grpo.data.layouts.golds import bare_gold, is_blank
from vlm_grpo.data.layouts.names import plain_name
from vlm_grpo.data.rows import SHOWN, RawRow, blamed_on, list_faults
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.flags import flag
from vlm_grpo.records import Example
from vlm_grpo.rewards import RewardFlags, Scorer
from vlm_grpo.rewards.attempts import question_text
from vlm_grpo.rewards.functions import AnswerReward
from vlm_grpo.rewards.judge.reward import JudgeReward
from vlm_grpo.rewards.registry import REWARDS
from vlm_grpo.terminal import printable, show, tell

OWN_COLUMNS = ("completion", "completion_ids", "solution", "prompt", "problem", "question", "grader", "rubric")
QUESTIONS = [name for tier in names.PROBLEM for name in tier if name != "text"]  # that may as well be the model's

logger = logging.getLogger(__name__)


@dataclass
class ScoreFlags(RewardFlags, RecipeFlag):
    file: str = flag("", "A data file; - reads JSON Lines from standard input.", positional=True, metavar="FILE")
    reward: str | None = flag(None, f"{', '.join(REWARDS)}, file.py:function or module:function.")
    reward_funcs: list[str] = flag([], "A recipe's rewards. Without --reward, their accuracy reward is used.")
    encoding: str | None = flag(None, "The file's text encoding, such as gbk (default: detected).")
    gold_format: str | None = flag(None, "How a reference names its option, as in training.", choices=GOLD_FORMATS)
    max_completion_length: int | None = flag(None, "The limit that `overlong` counts up to.")


def main(argv: list[str]) -> int:
    args, typed = parse_command(ScoreFlags, "vlm-grpo score", __doc__, argv)
    if args.tasks:
        raise ConfigError("The recipe's tasks each have their own rewards. Drop --config, and pass one as --reward.")
    if args.reward:
        args.reward_funcs, args.accuracy_reward = [args.reward], None
        args.judge_url = args.judge_url if args.reward == "judge" or "judge_url" in typed else None  # a recipe's
    if not args.reward_funcs:
        raise ConfigError("No reward was given. Pass --reward, for instance `--reward accuracy`.")
    scorer = Scorer(args.reward_funcs, flags=args)
    scorer = scorer.accuracy_only() if len(scorer.funcs) > 1 else scorer
    if scorer.flags.judge_url and args.judge_images:
        raise ConfigError("`score` reads no images. Pass --judge_images false, or use `vlm-grpo eval`.")
    (name,), (rows, origins) = scorer.funcs, _read_rows(args.file, args.encoding)
    rows = with_answers(rows, args.gold_format, origins)
    if isinstance(scorer.funcs[name], AnswerReward | JudgeReward):
        is_judge = isinstance(scorer.funcs[name], JudgeReward)
        _require_golds(rows, args.file, is_optional=is_judge)
        for warning in _unknown_to_the_judge(rows, origins) if is_judge else _gold_warnings(scorer, rows, origins):
            logger.warning(printable(warning))
    metrics: dict[str, float] = {}
    extras: dict[str, list[Any]] = {}
    hooks: dict[str, Any] = {"log_metric": metrics.__setitem__, "log_extra": extras.__setitem__}
    rewards = scorer.score_rows(list(map(_keywords, rows)), origins, None, args.max_completion_length, **hooks)[name]
    lines = [{"id": row.get("id", at), "reward": rewards[at]} for at, row in enumerate(rows)]
    show("\n".join(json.dumps(line, default=str) for line in lines))
    tell(_summary(name, rewards, metrics, extras.get("grader", [])))
    return 0


def _read_rows(file: str, encoding: str | None) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows, and how messages name each of them."""
    raws = list(read_file(file, encoding))
    if not raws:
        raise DataError(f"{file} has no rows.")
    origins = [f"Line {raw.line} of {file}" if raw.line else f"Row {at} of {file}" for at, raw in enumerate(raws)]
    return list(map(_checked, raws, origins)), origins


def _checked(raw: RawRow, origin: str) -> dict[str, Any]:
    if raw.fault:
        raise DataError(f"{origin}: {raw.fault}")
    values = _with_plain_names(raw.values)
    if "completion" not in values:
        raise DataError(f"{origin} has no `completion`. It has: {', '.join(values) or 'nothing'}.")
    completion = values["completion"]
    turns = completion if isinstance(completion, list) else [completion] if isinstance(completion, dict) else []
    if not all(isinstance(turn, dict) and "content" in turn for turn in turns):
        raise DataError(f"{origin}: `completion` must be one text, or a list of messages. Give each completion a row.")
    return values


def _with_plain_names(values: dict[str, Any]) -> dict[str, Any]:
    """The columns that we read, however the header spells them. A user's reward still gets the file's own names."""
    plain = {plain_name(column): value for column, value in values.items()}
    values = values | {name: plain[name] for name in OWN_COLUMNS if name in plain and name not in values}
    asked = [plain[name] for name in QUESTIONS if not is_blank(plain.get(name))]
    return values | {"problem": asked[0]} if asked and not question_text(values) else values


def with_answers(rows: list[dict[str, Any]], gold_format: str | None, origins: list[str]) -> list[dict[str, Any]]:
    """Rows of completions, with `solution`, `answers` and `choices` as training gives them to a reward."""
    flags = ColumnFlags(solution="solution")
    reading = GoldFormat(gold_format) if gold_format else GoldFormat.surveyed(choice_golds(rows, flags))
    read = []
    for origin, values in zip(origins, rows, strict=True):
        with blamed_on(origin):
            answers = read_answers(values, find_roles(tuple(values), flags)).in_letters(reading)
        gold = values.get("solution")
        if not (isinstance(gold, str) and bare_gold(gold) == answers.gold):  # a text keeps its wrapper
            gold = answers.gold
        read.append(values | answers.columns | ({} if gold is None else {"solution": gold}))
    return read


def _require_golds(rows: list[dict[str, Any]], file: str, is_optional: bool) -> None:
    """Beside a completion, a column such as `answer` could be the model's, so it is not taken for the gold."""
    if any(row.keys() & {"solution", "answers"} for row in rows):
        return
    columns = dict.fromkeys(column for row in rows for column in row)
    rivals = [column for column in columns if plain_name(column) in names.GOLD_NAMES - names.WEAK_GOLD_NAMES]
    if rivals or not is_optional:
        remedy = f"If `{rivals[0]}` holds the gold, rename it" if rivals else "Rename the column of golds"
        raise DataError(
            f"No row of {file} has `solution` or `answers`. The first has: {', '.join(rows[0])}. {remedy} to "
            f"`solution`.{' To judge with no gold, add an empty `solution`.' * is_optional}"
        )


def _unknown_to_the_judge(rows: list[dict[str, Any]], origins: list[str]) -> list[str]:
    warnings = []
    for what, lacks in (
        ("no gold. Put it in `solution` or `answers`", lambda row: is_blank(row.get("solution"))),
        ("no question. Put it in `question` or `prompt`", lambda row: not question_text(row)),
    ):
        if found := [origin for origin, row in zip(origins, rows, strict=True) if lacks(row)]:
            more = f", and {len(found) - 1:,} more" * (len(found) > 1)
            warnings.append(f"{found[0]}{more}: the judge gets {what}, if the judge needs it.")
    return warnings


def _gold_warnings(scorer: Scorer, rows: list[dict[str, Any]], origins: list[str]) -> list[str]:
    """What would stop a run. Nothing is trained here, so every row is graded all the same."""
    examples = [Example(at, origins[at], "", columns=row) for at, row in enumerate(rows)]
    review = scorer.golds.review(examples, needs_golds=False)
    return review.doubt_messages() + list_faults(review.bad, SHOWN).splitlines()


def _keywords(row: dict[str, Any]) -> dict[str, Any]:
    """A row under TRL's names."""
    keywords = {"completion_ids": None} | row | {"prompts": row.get("prompt"), "completions": row["completion"]}
    return {name: value for name, value in keywords.items() if name not in ("prompt", "completion")}


def _summary(name: str, rewards: list[float | None], metrics: dict[str, float], graders: list[str]) -> str:
    graded = [value for value in rewards if value is not None]
    mean = f"{sum(graded) / len(graded):.4f}" if graded else "none"
    lines = [f"{name}: {len(rewards)} rows, mean {mean}, {len(rewards) - len(graded)} not graded"]
    if counts := {key.rpartition("/")[2]: value for key, value in metrics.items() if "/share_" not in key}:
        lines.append(", ".join(f"{key.replace('_', ' ')}: {value}".removesuffix(".0") for key, value in counts.items()))
    if graders:
        lines.append("graded by: " + ", ".join(f"{grader} {count}" for grader, count in Counter(graders).most_common()))
    return "\n".join(lines)
