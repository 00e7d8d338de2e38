"""What a run leaves in its output folder for people to read: `run.jsonl` and `run_samples/`."""

from vlm_grpo.runlog.events import LOG_NAME, Event, has_run, read_events
from vlm_grpo.runlog.samples import SampledCompletion, SampledGroup, sample_group
from vlm_grpo.runlog.store import Snapshot, read_snapshots
from vlm_grpo.runlog.writer import RunLog

__all__ = [
    "LOG_NAME",
    "Event",
    "RunLog",
    "SampledCompletion",
    "SampledGroup",
    "Snapshot",
    "has_run",
    "read_events",
    "read_snapshots",
    "sample_group",
]
