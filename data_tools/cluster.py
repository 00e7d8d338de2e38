"""Give a data set the clusters and ranks that the frontier curriculum needs.

python data_tools/cluster.py --model_name_or_path Qwen/Qwen2.5-Math-1.5B --dataset_name math.jsonl --output math.parquet

Rows are clustered by the model's hidden states, pictures included, and ranked by how often it answers them rightly.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from clustering import curriculum_columns, k_means
from prepare import run_tool
from torch.nn.functional import normalize
from tqdm import tqdm

from vlm_grpo.cli.policy import parse_policy_flags
from vlm_grpo.config.policy import PolicyFlags
from vlm_grpo.data import Examples, load_train_set, write_parquet
from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.store.parquet import refuse_existing
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.evaluation import Policy, ValidationSet
from vlm_grpo.evaluation.loading import open_family, open_policy, usable_examples
from vlm_grpo.flags import at_least, flag, flags_of
from vlm_grpo.records import Prompt
from vlm_grpo.rewards import Scorer
from vlm_grpo.tools import Toolbox


@dataclass
class ClusterFlags(PolicyFlags):
    output: Path = flag(None, "A new Parquet file.", required=True)
    clusters: int = flag(64, "How many to make.", at_least(1))
    num_generations: int = flag(8, "Completions behind each pass rate.", at_least(1))
    temperature: float = flag(1.0, "The sampling temperature.")


def main(argv: list[str]) -> None:
    args = parse(argv)
    toolbox = Toolbox.of(args)
    scorer = Scorer(*toolbox.with_rewards(args.reward_funcs, args.reward_weights), args).accuracy_only()
    family = open_family(args, toolbox)
    examples = usable_examples(load_train_set(flags_of(DataArguments, args)), family, args)
    if args.clusters > len(examples):
        raise ConfigError(f"--clusters {args.clusters} is over the {len(examples):,} rows. Lower it.")
    vset = ValidationSet("rows", examples, args.num_generations, args.temperature, 1.0)
    log_dir = Path(tempfile.mkdtemp(prefix="vlm-grpo-cluster-")) if args.use_vllm else Path()
    with open_policy(args, family, [examples], log_dir, toolbox) as policy:
        labels = k_means(embeddings(read_states(policy, examples)), args.clusters, args.seed)
        rates = pass_rates(policy, vset, scorer, args.seed)
    columns = curriculum_columns(labels, rates, args.seed)
    write_parquet(examples.dataset, args.output, columns=columns)
    sizes = columns["cluster_size"]
    print(
        f"{args.output}: {len(rates):,} rows in {labels.max() + 1} clusters of {min(sizes):,} to {max(sizes):,}. "
        f"Never solved: {rates.count(0):,}. Always solved: {rates.count(1):,}. Not gradable: {rates.count(None):,}."
    )
    if len(set(rates) - {None}) == 1:
        print("All rows have the same pass rate, so the ranks are random. Check the prompt, the reward and the model.")


def parse(argv: list[str]) -> ClusterFlags:
    ignored = ("dataset_name", "eval_dataset_name")
    args, _ = parse_policy_flags(ClusterFlags, "data_tools/cluster.py", __doc__, argv, ignored)
    if args.eval_dataset_name:
        raise ConfigError("Only training rows need clusters. Drop --eval_dataset_name.")
    refuse_existing(args.output)
    return args


def read_states(policy: Policy, examples: Examples) -> torch.Tensor:
    home = policy.model.device  # the CPU if vLLM is to generate; it has not taken the GPU yet
    policy.model.to("cuda" if torch.cuda.is_available() else home)
    rows = tqdm(examples, "Embedding", unit=" rows", delay=2)
    states = torch.stack([prompt_states(policy, policy.family.encode(example)) for example in rows])
    policy.model.to(home)
    torch.cuda.empty_cache()
    return states


@torch.no_grad()
def prompt_states(policy: Policy, prompt: Prompt) -> torch.Tensor:
    """[2, width]: the mean last hidden state of the text tokens, and of the image tokens (NaN if there are none)."""
    model, family = policy.model, policy.family
    inputs = family.collate([prompt], device=model.device)
    states = model.base_model(**inputs, use_cache=False).last_hidden_state[0].float().cpu()  # [P, width]
    is_image = torch.tensor([token in family.banned_ids for token in prompt.ids])
    return torch.stack([states[~is_image].mean(0), states[is_image].mean(0)])


def embeddings(states: torch.Tensor) -> np.ndarray:
    """[rows, 2, width] to [rows, 2 × width]. Words and pictures weigh the same, however many tokens each has."""
    # Centring takes out what all rows share, such as the instructions.
    centred = (states - states.nanmean(0)).nan_to_num(0.0)
    scale = states.nan_to_num(0.0).norm(dim=2).max()
    return normalize(centred, dim=2, eps=1e-3 * float(scale)).flatten(1).numpy()  # eps: rounding is not a direction


def pass_rates(policy: Policy, vset: ValidationSet, scorer: Scorer, seed: int) -> list[float | None]:
    policy.engine.publish(0)
    with tqdm(total=len(vset.examples), desc="Answering", unit=" rows", delay=2) as bar:
        rows = policy.answer(vset, scorer, seed, lambda groups: bar.update(len(groups)))
    if not any(row.outcome for row in rows):
        raise DataError(f"The reward `{scorer.accuracy_name}` could grade no row. Choose another with --reward_funcs.")
    return [fmean(row.right) if row.outcome else None for row in rows]


if __name__ == "__main__":
    run_tool(main)
