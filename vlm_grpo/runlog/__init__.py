"""What a run leaves in its output folder for people to read: `run.jsonl` and `run_samples/`."""

from vlm_grpo.runlog.events import has_run, read_events

__all__ = ["has_run", "read_events"]
