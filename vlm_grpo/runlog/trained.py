"""The settings that a model was trained with, from its run's log or from its export."""

import json
import re
from pathlib import Path
from typing import Any

from vlm_grpo.errors import ConfigError
from vlm_grpo.runlog.events import has_run, read_events

SETTINGS, VERSION = "vlm_grpo_settings.json", 1
PROMPTS = ("system_prompt", "question_template", "chat_template_kwargs")  # in which a slash is just text
PLACE_NAME = re.compile(r"(_dir|_root|_path|_url|_pattern|dataset_name|run_name|_checkpoint)$")
PLACE = re.compile(r"/|\.(py|json|ya?ml)\b")


def trained_settings(folder: Path) -> dict[str, Any]:
    """The last logged config of a run's folder, a checkpoint or an export. Empty if it has none."""
    if (path := folder / SETTINGS).is_file():
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] <= VERSION:
                return dict(stored["config"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"Cannot read {path} ({error}). Export the run again, or delete that file.") from error
        raise ConfigError(f"{path} was written by a later release. Upgrade vlm-grpo.")
    run = folder.resolve()
    run = run.parent if run.name == "adapter" or run.name.startswith("checkpoint-") else run
    starts = [event.data["config"] for event in read_events(run) if event.kind == "start"] if has_run(run) else []
    return starts[-1] if starts else {}


def write_settings(settings: dict[str, Any], folder: Path) -> None:
    if settings:
        stored = {"version": VERSION, "config": _without_places(settings)}
        (folder / SETTINGS).write_text(json.dumps(stored, indent=1))


def _without_places(value: Any) -> Any:
    """Exports get shared, so every setting that names a file, a folder or a host is left out."""
    if isinstance(value, dict):
        kept = (name for name, item in value.items() if name in PROMPTS or not _is_place(name, item))
        return {name: value[name] if name in PROMPTS else _without_places(value[name]) for name in kept}
    return list(map(_without_places, value)) if isinstance(value, list) else value


def _is_place(name: str, value: object) -> bool:
    texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    return bool(PLACE_NAME.search(name)) or any(map(PLACE.search, texts))
