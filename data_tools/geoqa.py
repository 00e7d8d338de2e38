"""Prepare GeoQA, by default from the hub's leonardPKU/GEOQA_8K_R1V with its test split for validation.

python data_tools/geoqa.py --output_dir data/geoqa
"""

from prepare import graded_by, load_splits, run_tool, tool_parser, write_splits

SOURCE = "leonardPKU/GEOQA_8K_R1V"


def main(argv: list[str]) -> None:
    args = tool_parser(__doc__, validation_size=0.05).parse_args(argv)
    if not args.dataset_name:
        args.dataset_name = [SOURCE]
        if not args.eval_dataset_name and args.validation_size is None:
            args.eval_dataset_name = [f"{SOURCE}@test"]
    write_splits(load_splits(args), args.output_dir, args.max_pixels, graded_by("math"))


if __name__ == "__main__":
    run_tool(main)
