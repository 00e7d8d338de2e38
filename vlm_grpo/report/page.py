"""Fills the template, and writes `report.html`."""

import json
import re
import time
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup, escape

from vlm_grpo.atomic import written_whole
from vlm_grpo.errors import ConfigError
from vlm_grpo.report.curves import LoggedRun, charts, lines, load_runs
from vlm_grpo.report.overview import Overview
from vlm_grpo.runlog.events import validated_rows
from vlm_grpo.runlog.samples import Record
from vlm_grpo.runlog.store import spread

REPORT_NAME = "report.html"
SAMPLE_BYTES, ROW_BYTES = 13_000_000, 2_000_000  # for all runs together
BLANK: tuple[object, ...] = (None, "", [], {})


def write_report(run_folders: Iterable[str | Path] | str | Path, output: str | Path | None = None) -> Path:
    """Write the page for these runs, by default as `report.html` in the first one's folder, and return its path."""
    given = [run_folders] if isinstance(run_folders, str | Path) else run_folders
    folders = list(dict.fromkeys(Path(folder).resolve() for folder in given))
    if not folders:
        raise ConfigError("A report needs at least one run. Give its --output_dir.")
    page = _render(load_runs(folders))
    path = folders[0] / REPORT_NAME if output is None else Path(output).resolve()
    try:
        with written_whole(path) as scratch:
            scratch.write_bytes(page.encode(errors="replace"))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Try `vlm-grpo report --output FILE`.") from error
    return path


def _render(runs: list[LoggedRun]) -> str:
    all_charts = charts(runs)
    data = {
        "runs": [{"name": run.name, "colour": run.colour} for run in runs],
        "charts": {chart.key: list(lines(runs, chart.key)) for chart in all_charts},
        "snapshots": [
            {"run": index, **snapshot}
            for index, run in enumerate(runs)
            for snapshot in _snapshots_within(run, SAMPLE_BYTES / len(runs))
        ],
        "rows": [{"run": at, **each} for at, run in enumerate(runs) for each in _rows(run, ROW_BYTES / len(runs))],
    }
    assets = PackageLoader("vlm_grpo.report", "assets")
    environment = Environment(
        loader=assets, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["mark_code"] = _mark_code
    return environment.get_template("report.html.jinja").render(
        runs=runs,
        overviews=[Overview(run) for run in runs],
        charts=all_charts,
        settings=_settings(runs, "config"),
        versions=_settings(runs, "versions"),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        data=_script_json(data),
        asset=lambda name: Markup(assets.get_source(environment, name)[0]),
    )


def _snapshots_within(run: LoggedRun, max_bytes: float) -> list[Record]:
    """All of them if they fit. Otherwise training and each validation set give up the same share."""
    records = {(each["validation_set"], each["step"]): each for each in run.snapshots}
    sizes: dict[str | None, dict[int, int]] = {}
    for (name, step), record in records.items():
        sizes.setdefault(name, {})[step] = len(_script_json(record).encode())
    total = sum(sum(series.values()) for series in sizes.values())
    return [
        records[name, step]
        for name, series in sizes.items()
        for step in spread(series, sum(series.values()) * max_bytes / total)
    ]


def _rows(run: LoggedRun, max_bytes: float) -> list[Record]:
    """For each validation set, its questions, and by step whether each row was right, with its answer."""
    asked = {event.data["set"]: event.data["asked"] for event in run.of_kind("rows") if event.data.get("asked")}
    sets = []
    for name, questions in asked.items():
        steps = {step: [row and row[3:] for row in rows] for step, rows in validated_rows(run.events, name).items()}
        kept = spread({step: len(json.dumps(rows)) for step, rows in steps.items()}, max_bytes / len(asked))
        sets.append({"validation_set": name, "asked": questions, "steps": [(step, steps[step]) for step in kept]})
    return sets


def _settings(runs: list[LoggedRun], section: str) -> list[tuple[str, list[str], bool]]:
    """A row for each name, with each run's value, and whether those that have it differ. Such rows come first."""
    tables, rows = [run.start[section] for run in runs], []
    for name in {name for table in tables for name in table}:
        blank = BLANK[:1] if name == "question_template" else BLANK  # there, null is the default template
        values = {None if table[name] in blank else _shown(table[name]) for table in tables if name in table}
        rows.append((name, [_shown(table.get(name, "")) for table in tables], len(values) > 1))
    return sorted(rows, key=lambda row: (not row[2], row[0]))


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _mark_code(advice: str) -> Markup:
    """Flags and commands, set as code so that no line breaks inside one."""
    return Markup(re.sub(r"`([^`]+)`|(--\w+)", r"<code>\1\2</code>", str(escape(advice))))


def _script_json(value: object) -> Markup:
    """JSON with `<` escaped, so that no completion can close the script element that holds it."""
    return htmlsafe_json_dumps(value, ensure_ascii=False, separators=(",", ":"))
