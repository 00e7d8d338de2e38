"""Convert any data that `--dataset_name` takes to the Parquet layout in docs/formats.md.

python data_tools/convert.py --dataset_name questions.csv --output_dir data/mine --validation_size 0.05
"""

from prepare import load_splits, run_tool, tool_parser, write_splits


def main(argv: list[str]) -> None:
    args = tool_parser(__doc__).parse_args(argv)
    write_splits(load_splits(args), args.output_dir, args.max_pixels)


if __name__ == "__main__":
    run_tool(main)
