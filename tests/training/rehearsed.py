"""On each of two ranks: a rehearsal, and a layer that `auto` does not recompute, leave the weights the same."""

import gc
import sys
from dataclasses import replace

import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.toy_rewards import varied
from tests.training.fixtures import GROUP, fixed_rollouts, stock_rows
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.planning.memory import memory_of
from vlm_grpo.training import fitting


def weights(model, folder, deepspeed, lora, rehearses):
    rehearsals = []
    fitting.REHEARSING_DEVICES = ("cpu",) if rehearses else ()
    fitting.peak_rise = lambda work: rehearsals.append(work()) or 0
    fitting.memory_of = lambda run: replace(memory_of(run), spared_layers=int(rehearses))
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    sizes = {"num_generations": GROUP, "per_device_train_batch_size": GROUP, "gradient_accumulation_steps": 2}
    run = {"max_steps": 2, "learning_rate": 1e-2, "max_completion_length": 12, "save_strategy": "no"}
    args = VLMGRPOConfig(
        f"{folder}/{deepspeed}-{lora}-{rehearses}",
        deepspeed=deepspeed,
        max_tokens_per_micro_batch="auto",
        **sizes,
        **run,
    )
    torch.manual_seed(0)
    adapter = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    trainer = VLMGRPOTrainer(model, varied, args, stock_rows(), peft_config=adapter, rollout_func=fixed_rollouts)

    def own():
        return [getattr(weight, "ds_tensor", weight).detach().clone() for weight in trainer.model.parameters()]

    before = own()
    trainer.train()
    assert len(rehearsals) == 2 * rehearses and len(set(trainer.ranks.gather(trainer.passes.token_budget))) == 1
    assert [layer.gradient_checkpointing for layer in trainer.model.get_decoder().layers] == [True, not rehearses]
    assert not all(map(torch.equal, own(), before))
    return own()


if __name__ == "__main__":
    gc.freeze()  # or each training's collections walk the libraries
    for stage, lora in ((None, False), ("zero2", False), ("zero3", False), ("zero3", True)):
        plain, rehearsed = (weights(*sys.argv[1:], stage, lora, rehearses) for rehearses in (False, True))
        assert all(map(torch.equal, plain, rehearsed)), stage
        print(f"{stage}: the same weights", flush=True)
