"""One self-contained page that shows a run, or several side by side."""

from vlm_grpo.report.page import write_report

__all__ = ["write_report"]
