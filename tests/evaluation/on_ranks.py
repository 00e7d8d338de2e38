"""Validates five rows on three real ranks, and prints what each rank got. Run as `python -m`, with a model's folder."""

import json
import multiprocessing
import sys
from types import SimpleNamespace

import torch.distributed as dist
from datasets import Dataset

from tests import tiny
from tests.toy_rewards import varied
from vlm_grpo.data import Examples
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.driver import Driver
from vlm_grpo.engines.hf.engine import TransformersEngine
from vlm_grpo.errors import RewardError
from vlm_grpo.evaluation import ValidationSet
from vlm_grpo.evaluation.metrics import summarise
from vlm_grpo.evaluation.policy import Answerer
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.records import Sampling
from vlm_grpo.rewards import Scorer


def run(folder, reward=varied, batch_prompts=1, seed=0, n=2):
    family, scorer = family_from_pretrained(folder), Scorer([reward])
    rows = Dataset.from_list([{"problem": f"Question {row}?", "solution": str(row)} for row in range(5)])
    engine, groups = Driver(TransformersEngine(tiny.load(folder), family)), []
    sampling = Sampling(n=8, max_tokens=4, stop_ids=(), temperature=0)
    answerer = Answerer(family, engine, sampling, Ranks(60), batch_prompts)
    results = answerer.answer(ValidationSet("five", Examples(rows), n, 0.7, 0.9), scorer, seed, groups.extend)
    return SimpleNamespace(rows=results, groups=groups, metrics=summarise(results, n))


def fails_on_row_four(solution, **_):
    return [1 / (4 - int(gold)) for gold in solution]


def main(rank, folder, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    result, failure = run(folder), None
    try:
        run(folder, fails_on_row_four)
    except RewardError as error:
        failure = str(error)
    reports = Ranks(60).gather({"metrics": result.metrics, "groups": len(result.groups), "failure": failure})
    if rank == 0:
        print(json.dumps(reports), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":  # forked, so that the imports are paid for once
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.starmap(main, [(rank, *sys.argv[1:]) for rank in range(3)], chunksize=1)
