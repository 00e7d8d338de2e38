"""Two evaluations of the same rows, paired by row."""

import re
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from vlm_grpo.errors import DataError
from vlm_grpo.evaluation.outcomes import Outcome
from vlm_grpo.evaluation.stored import StoredRow, by_category, read_rows, read_summary
from vlm_grpo.evaluation.verdict import Verdict
from vlm_grpo.terminal import table

# Flags that say which model ran, where, and on which files. A difference in any other can move a score.
NOT_SETTINGS = re.compile(
    "model_(name_or_path|revision)|.*(dataset|_dir|_column|vllm|_sampling|batch_size).*|num_generations_eval|eval_.*"
    "|judge_(url|api_key_env|concurrency|timeout|retries)|reward_deadline|tool_concurrency|config|tasks|like_run|by|image_root|encoding|seed|shuffle_(images|frames)|blank_tool_images|skip_bad_rows|trust_remote_code"
)
Pair = tuple[Outcome, Outcome]  # of a row, in A and in B
NAMES = ("A", "B")


def compare(first: Path, second: Path, by: str | None, shown: int) -> str:
    """The text that `vlm-grpo compare` prints. `shown` rows are listed of those fixed, and of those broken."""
    a, b = read_summary(first), read_summary(second)
    names = [(name, name) for name in a["sets"] if name in b["sets"]]
    if len(a["sets"]) == len(b["sets"]) == 1:  # a set is named after its file, which may have been renamed
        names = [(*a["sets"], *b["sets"])]
    if not names:
        raise DataError(
            f"{first} has the sets {', '.join(a['sets'])}, and {second} has {', '.join(b['sets'])}. Evaluate both "
            "models on the same sets, named alike with --dataset_name NAME=SOURCE."
        )
    lines = [f"A: {first} ({a['model']})", f"B: {second} ({b['model']})"]
    has_column = False
    for own, other in names:
        before, after = read_rows(first, own, a["rows"][own], by), read_rows(second, other, b["rows"][other], by)
        _refuse_other_rows(before, after, f"{first} and {second} are not of the same rows")
        graded = [(x, y, (x.outcome, y.outcome)) for x, y in zip(before, after, strict=True) if x.outcome and y.outcome]
        if not graded:
            raise DataError(f"No row of {own} is graded in both. Evaluate both models with the same --reward_funcs.")
        has_options = any(row.has_options for row in (*before, *after))
        notes = _differences(_settings(a, own, has_options), _settings(b, other, has_options))
        if ungraded := len(before) - len(graded):
            notes.append(f"Left out, because A or B could not grade them: {ungraded:,} row(s).")
        if split := by_category([(y.categories or x.categories, pair) for x, y, pair in graded]):
            has_column = True
            header = [by, "rows", "A", "B", "B minus A", "95% interval", "fixed", "broken"]
            notes += ["", *table(header, [[label, *_cells(pairs)] for label, pairs in split.items()])]
        notes += _changed_rows([(row, *pair) for _, row, pair in graded], shown)
        verdict = Verdict(NAMES, [pair for _, _, pair in graded], **b["controls"][other])
        lines += ["", f"{own}: {verdict}", *(f"  {note}".rstrip() for note in notes)]
    if by and not has_column:
        raise DataError(
            f"Neither {first} nor {second} has a value in the column {by}. Check its name. If they are from the first "
            "release, which kept no columns, run `vlm-grpo eval` again for one of them."
        )
    if unpaired := sorted({*a["sets"], *b["sets"]} - {name for pair in names for name in pair}):
        lines += ["", f"Not compared, because only one of the two has them: {', '.join(unpaired)}."]
    return "\n".join(lines)


def _refuse_other_rows(before: list[StoredRow], after: list[StoredRow], complaint: str) -> None:
    remedy = "Evaluate both models on the same data, in the same order."
    if len(before) != len(after):
        raise DataError(f"{complaint}: they have {len(before):,} and {len(after):,} rows. {remedy}")
    for a, b in zip(before, after, strict=True):
        images = (a.fingerprint, b.fingerprint) if a.fingerprint and b.fingerprint else (_files(a), _files(b))
        same_images = images[0] == images[1] or not all(images)
        parts = {"question": a.problem == b.problem, "gold": a.solution == b.solution, "image or video": same_images}
        for part in (part for part, same in parts.items() if not same):
            raise DataError(f"{complaint}: {a.origin} and {b.origin} differ in their {part}. {remedy}")


def _files(row: StoredRow) -> list[str]:
    """Without a fingerprint, all that tells images apart is the file names at the end of the origin."""
    names = re.search(r" \(([^()]*)\)$", row.origin)
    return [name.rpartition("/")[2] for name in names[1].split(", ")] if names else []


def _settings(summary: Mapping[str, Any], name: str, has_options: bool) -> dict[str, Any]:
    flags = summary["flags"] | summary["sets"][name].get("flags", {})
    if not flags.get("accuracy_reward"):  # before version 3, the one in use was not recorded
        flags.pop("accuracy_reward", None)
    flags = {flag: value for flag, value in flags.items() if not NOT_SETTINGS.fullmatch(flag)}
    flags = {"tools": None, "environment": None} | flags  # version 1 had none
    flags["show_options"] = has_options and flags.get("show_options", False)  # the first release showed none
    return flags | {key: summary["sets"][name].get(key) for key in ("n", "temperature", "top_p")}


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    differing = [f"{name} ({a[name]!r:.40} and {b[name]!r:.40})" for name in a if name in b and a[name] != b[name]]
    return [f"These settings differ too, and may explain a difference: {', '.join(differing)}."] if differing else []


def _cells(pairs: list[Pair]) -> list[object]:
    verdict = Verdict(NAMES, pairs)
    means, gain, figures = (f"{fmean(scores):.3f}" for scores in verdict.scores()), verdict.gain, verdict.figures()
    interval = f"{gain.low:+.3f} to {gain.high:+.3f}"
    return [len(pairs), *means, f"{gain.mean:+.3f}", interval, figures["fixed"], figures["broken"]]


def _changed_rows(rows: list[tuple[StoredRow, Outcome, Outcome]], shown: int) -> list[str]:
    lines = []
    for title, is_solved in (("Fixed", True), ("Broken", False)):
        changed = [(row, a, b) for row, a, b in rows if a.solved != b.solved == is_solved]
        if changed[:shown]:
            lines += ["", f"{title}{f' (the first {shown:,} of {len(changed):,})' * (len(changed) > shown)}:"]
        for row, a, b in changed[:shown]:
            lines.append(f"  {row.origin}: {row.problem!r:.100}")
            lines.append(f"    gold {row.solution!r:.60}, A {a.answer!r:.60}, B {b.answer!r:.60}")
    return lines
