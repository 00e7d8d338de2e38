"""Prepare CLEVR counting, by default from the hub's leonardPKU/clevr_cogen_a_train.

python data_tools/clevr_count.py --output_dir data/clevr_count

To validate out of domain, as R1-V does, add --eval_dataset_name superclevr_test200_counting_problems.jsonl.
"""

from prepare import graded_by, load_splits, run_tool, tool_parser, write_splits

SOURCE = "leonardPKU/clevr_cogen_a_train"


def main(argv: list[str]) -> None:
    args = tool_parser(__doc__, validation_size=0.01).parse_args(argv)
    args.dataset_name = args.dataset_name or [SOURCE]
    write_splits(load_splits(args), args.output_dir, args.max_pixels, graded_by("count"))


if __name__ == "__main__":
    run_tool(main)
