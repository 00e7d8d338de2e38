"""Write one self-contained page that shows a finished or running job, and print its path."""

from dataclasses import dataclass

from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.flags import flag
from vlm_grpo.report import write_report
from vlm_grpo.terminal import printable


@dataclass
class ReportFlags:
    runs: list[str] = flag([], "A run's --output_dir. Several runs are overlaid.", positional=True, metavar="RUN")
    output: str | None = flag(None, "The file to write (default: report.html in the first RUN).")


def main(argv: list[str]) -> int:
    args, _ = parse_command(ReportFlags, "vlm-grpo report", __doc__, argv)
    print(printable(write_report(args.runs, args.output)))
    return 0
