"""Did training help? Compare two `vlm-grpo eval` folders of the same rows, paired by row."""

from dataclasses import dataclass
from pathlib import Path

from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.evaluation.comparison import compare
from vlm_grpo.flags import at_least, flag
from vlm_grpo.terminal import show


@dataclass
class CompareFlags:
    first: Path = flag(None, "One evaluation's --output_dir, such as before training.", positional=True, metavar="A")
    second: Path = flag(None, "The other. The difference is B minus A.", positional=True, metavar="B")
    by: str | None = flag(None, "Also split the rows by this column of the data, nested as `a.b`.")
    show: int = flag(10, "List up to this many fixed and broken rows.", at_least(0))


def main(argv: list[str]) -> int:
    args, _ = parse_command(CompareFlags, "vlm-grpo compare", __doc__, argv)
    show(compare(args.first, args.second, args.by, args.show))
    return 0
