"""Read every row, image and video, show how they were understood, and list every fault. A fault gives exit status 1.

With a model, its processor shows and measures the prompts. No weights are loaded.
"""

import json
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median_high
from typing import Any

from vlm_grpo.cli.audit import Audit, leaks
from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.config.policy import RecipeFlag, SourceFlags
from vlm_grpo.config.tasks import for_task
from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.load import scan_eval_sets, scan_train_set
from vlm_grpo.data.prompts import LimitFlags, PromptFlags, prompt_text
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import flag, flags_of
from vlm_grpo.records import Example, Prompt
from vlm_grpo.rewards import RewardFlags, Scorer, resolve_reward
from vlm_grpo.terminal import counted, shorten, show, tell
from vlm_grpo.tools import OfferFlags, Toolbox
from vlm_grpo.tools.loading import OFF

SHOWN_CHARACTERS = 3000
TRAINING = "the training data"


@dataclass
class CheckFlags(RewardFlags, OfferFlags, LimitFlags, PromptFlags, SourceFlags, DataArguments, RecipeFlag):
    rows: bool = flag(False, "Print one JSON line per training row. The report then goes to standard error.")
    reward_funcs: list[str] | None = flag(None, "The rewards that must read each reference (default: accuracy).")


def main(argv: list[str]) -> int:
    args, typed = parse_command(CheckFlags, "vlm-grpo check", __doc__, argv, "%(prog)s --dataset_name X [flags]")
    given = [name for name in (*args.prompt_limits, "tools", "environment") if name in typed]
    if given and not args.model_name_or_path and not args.config:
        raise ConfigError(f"--{given[0]} concerns a model's prompts. Pass --model_name_or_path too.")
    if not args.tasks:
        return _check(args)
    if args.dataset_name:
        raise ConfigError("The recipe has tasks, and each has its own data. Drop the other dataset_name.")
    statuses = [_check(for_task(args, task), f"== Task {task['name']} ==") for task in args.tasks]
    return max(*statuses, _check(args, "== The recipe's own validation sets ==") if args.eval_dataset_name else 0)


def _check(args: CheckFlags, heading: str = "") -> int:
    say = tell if args.rows else show
    if heading:
        say(heading)
    data, style, scorer = flags_of(DataArguments, args), args.prompt_style, _scorer(args)
    sets = {TRAINING: scan_train_set(data, warn=False)} if args.dataset_name or not args.tasks else {}
    sets |= {f"validation set {name}": rows for name, rows in scan_eval_sets(data, warn=False).items()}
    encode = _encoder(args) if args.model_name_or_path else None
    needs_golds = bool(args.reward_funcs) or not args.rows
    audits = [Audit(name, style, scorer, encode, len(sets) > 1, needs_golds) for name in sets]
    for audit in audits:
        for example in audit.read(sets[audit.name]):
            if args.rows and audit.name == TRAINING and not show(_as_json(example)):
                return 141  # as after SIGPIPE: `| head` has had enough
    report, faults = _report(audits, data.skip_bad_rows)
    say(report)
    return 1 if faults else 0


def _as_json(example: Example) -> str:
    row = {"problem": example.problem, "solution": example.solution, "images": [it.size for it in example.images]}
    videos = [{"size": it.size, "seconds": it.duration, "times": it.times()} for it in example.videos]
    return json.dumps(row | ({"videos": videos} if videos else {}) | {"prompt": prompt_text(example)})


def _scorer(args: CheckFlags) -> Scorer | None:
    """Reward models read no gold, so they are not loaded."""
    names = args.reward_funcs or ([] if args.solution_column == "none" else ["accuracy"])
    functions = [name for name in names if name != OFF and resolve_reward(name)]
    if args.accuracy_reward and "/" in args.accuracy_reward and not resolve_reward(args.accuracy_reward):
        args.accuracy_reward = None
    return Scorer(functions, flags=args) if functions else None


def _encoder(args: CheckFlags) -> Callable[[Example], Prompt]:
    from vlm_grpo.families import family_from_pretrained

    source: dict[str, Any] = {"trust_remote_code": args.trust_remote_code, "revision": args.model_revision}
    family = family_from_pretrained(args.model_name_or_path, **source, **args.prompt_limits)
    Toolbox.of(args).attach(family)  # the tools' descriptions count towards a prompt's length
    return family.encode


def _report(audits: list[Audit], skip_bad_rows: bool) -> tuple[str, int]:
    lines, faults = [], 0
    for audit in audits:
        lines.append(f"{audit.name[0].upper()}{audit.name[1:]}: {counted(audit.rows, 'row')}")
        lines += _columns(audit) + _summary(audit)
        lines += _first_prompt(audit) if audit is audits[0] else []
    warnings = list(dict.fromkeys(each for audit in audits for each in audit.warnings))
    lines += _section("Warnings; training goes on in spite of them", warnings)
    for audit in audits:
        skipped = skip_bad_rows and len(audit.unusable) < audit.rows
        remedy = "--skip_bad_rows drops them" if skipped else "fix them, or drop them with --skip_bad_rows"
        lines += _section(f"Rows that cannot be used; {remedy}", audit.unusable)
        lines += _section("Golds that could mean two things", audit.review.doubt_messages())
        faults += len(audit.unusable) * (not skipped) + len(audit.review.doubts)
    for audit in audits[1:] if audits[0].name == TRAINING else ():
        leaked = leaks(audits[0], audit)
        lines += _section(f"Training rows that also occur in {audit.name}; remove them from one of the two", leaked)
        faults += len(leaked)
    verdict = f"{counted(faults, 'fault')} found." if faults else "No faults found."
    verdict += f" Read the warning{'s' * (len(warnings) > 1)} above." * bool(warnings)
    return "\n".join([*lines, verdict]), faults


def _columns(audit: Audit) -> list[str]:
    """Files with the same layout are shown once."""
    alike: dict[str, list[str]] = {}
    for file, roles in audit.roles.items():
        table = "".join(f"\n    {role + ':':<18}{', '.join(columns):.500}" for role, columns in roles.items())
        alike.setdefault(table, []).append(file)
    names = (f"{file} and {len(more):,} more" if more else file for file, *more in alike.values())
    return [f"  Columns of {name}:{table}" for name, table in zip(names, alike, strict=True)]


def _summary(audit: Audit) -> list[str]:
    lines = [f"  Images per row: {_tally(audit.image_counts)}"] if audit.image_counts else []
    lines += [f"  Videos per row: {_tally(audit.video_counts)}"] if any(audit.video_counts) else []
    for title, values in audit.measures.items():
        if values:
            lines.append(f"  {title}: least {min(values):,}, median {median_high(values):,}, most {max(values):,}")
    lines += [f"  {title}: {counted(count, 'row')}" for title, count in audit.kinds.items() if count]
    lines += [f"  {line}" for line in audit.review.summary()]
    for gold, count in audit.golds.most_common(1):
        share = count / audit.golds.total()
        lines.append(f"  Commonest answer: {gold!r:.80}, {share:.1%} of the rows. Always giving it would score that.")
    for column, rows in audit.left_out.items():
        remedy = f"If the model needs it, put {{column:{column}}} in --question_template."
        lines.append(f"  Note: in {counted(rows, 'row')}, the prompt leaves out `{column}`. {remedy}")
    return lines


def _tally(rows: dict[int, int]) -> str:
    return ", ".join(f"{count} in {counted(rows[count], 'row')}" for count in sorted(rows))


def _first_prompt(audit: Audit) -> list[str]:
    if not audit.first_prompt:
        return []
    origin, text = audit.first_prompt
    quoted = textwrap.indent(shorten(text, SHOWN_CHARACTERS).rstrip("\n"), "    | ", lambda _: True)
    how = "as the model sees it" if audit.encode else "before a model's chat template"
    return [f"  The prompt of {origin}, {how}:", quoted]


def _section(title: str, messages: list[str]) -> list[str]:
    return [f"{title} ({len(messages):,}):", *(f"  {message}" for message in messages)] if messages else []
