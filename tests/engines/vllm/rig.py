"""A tiny policy with a real vLLM engine, and plain Transformers as the oracle for its log-probs."""

import copy
import importlib.util
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.engines.driving import generate
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.driver import Driver
from vlm_grpo.engines.vllm.engine import VLLMEngine
from vlm_grpo.engines.vllm.fleet import Fleet
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.families import load_family
from vlm_grpo.records import Sampling

SMALL_CACHE = {"kv_cache_memory_bytes": 2**25}  # filling the usual one with zeros takes seconds
needs_vllm = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed")


def with_lora(model, encoder=False, **options):
    """An adapter on every linear layer and expert of the language model, and perhaps of the vision encoder."""
    inside = set(model.modules() if encoder else model.get_decoder().modules()) - {model.get_output_embeddings()}
    layers = [name for name, each in model.named_modules() if each in inside and isinstance(each, torch.nn.Linear)]
    experts = [name for name, _ in model.named_parameters() if ".experts." in name]
    targets = {"target_modules": layers, "target_parameters": experts or None}
    return get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 12, **targets, **options}))


class Rig:
    def __init__(self, model, processor, log_dir, max_pixels=None, **settings):
        self.model, self.version = model.eval(), 0
        self.bidirectional_images = False  # in the oracle; vLLM's CPU attention is always causal
        self.family = load_family(model.config, processor, max_pixels=max_pixels)
        settings["engine_kwargs"] = SMALL_CACHE | settings.get("engine_kwargs", {})
        self.settings = VLLMSettings(**{"max_model_length": 512, "bucket_mb": 0.1, "log_dir": log_dir, **settings})
        self.fleet = Fleet(self.settings, Ranks())
        self.engine = Driver(VLLMEngine(self.fleet, self.family, model, lambda: self.version))
        self.prompts = [self.family.encode(example) for example in tiny.mixed_examples(self.family.has_tower)]
        self.sampling = Sampling(2, 6, self.family.stop_ids(None), self.family.banned_ids, temperature=0.7)

    def update(self, only=""):
        """Move the trainable weights whose names contain `only`, as an optimiser step would."""
        generator = torch.Generator().manual_seed(self.version)
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and only in name:
                parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
        self.version += 1

    def sync(self):
        """Sync, and return the names of the tensors that were sent."""
        with patch.object(self.fleet, "send_bucket", wraps=self.fleet.send_bucket) as send_bucket:
            self.engine.publish(self.version)
        self.bytes_sent = sum(call.args[0].size for call in send_bucket.call_args_list)
        return {slot.name for call in send_bucket.call_args_list for slot in call.args[0].slots}

    def sends_only_the_adapter(self):
        """Whether a sync after an update does, in no more than twice the adapter's bytes."""
        self.update()
        size = sum(weight.nbytes for name, weight in self.model.named_parameters() if "lora_" in name)
        return all("lora_" in name for name in self.sync()) and 0 < self.bytes_sent <= 2 * size

    def generate(self, **sampling):
        return generate(self.engine, self.prompts, replace(self.sampling, **sampling), range(len(self.prompts)))

    def flow(self, recompute):
        """The same engine, driven so that it samples between calls."""
        engine = VLLMEngine(self.fleet, self.family, self.model, lambda: self.version)
        engine.settings, engine.flowing = replace(self.settings, recompute_after_sync=recompute), True
        engine.weights = self.engine.engine.weights
        return Driver(engine)

    def update_in_mid_completion(self, flow, prompts, tokens):
        """Submit completions of that many tokens, and sync once they have a few. Returns the old policy, too."""
        flow.publish(self.version)
        old, [before] = copy.deepcopy(self.model), flow.work()
        self.update()
        tickets = flow.submit(prompts, replace(self.sampling, max_tokens=tokens, stop_ids=()), range(len(prompts)))
        wait_until(lambda: flow.work()[0].steps >= before.steps + max(3, tokens // 20), pause=0.001)
        flow.publish(self.version)
        return tickets, old

    def stamped_gap(self, groups, old):
        """As `gap`, with each token held to the weights that it is stamped with."""
        gaps = []
        for group in groups:
            for [turn] in (completion.turns for completion in group.completions):
                with patch.object(self, "model", old):
                    before = self.policy_logps(group.prompt, turn.ids)
                is_new = torch.tensor(turn.versions) == self.version
                assert {*turn.versions} <= {self.version - 1, self.version}
                wanted = torch.where(is_new, self.policy_logps(group.prompt, turn.ids), before)
                gaps.append((wanted - torch.tensor(turn.rollout_logps)).abs().max().item())
        return max(gaps)

    def awkward_rollouts(self):
        """Images of extreme shapes, one image twice, and a question that spells out the placeholder."""
        images = [[tiny.noise_image(0, size)] for size in [(1, 1), (3, 3), (900, 2), (3, 700), (333, 257)]]
        question = f"Is {self.family.tokenizer.decode(self.family.banned_ids[:1])} a token?"
        prompts = [self.family.encode(tiny.example(question, row)) for row in [*images, images[1] * 2, []]]
        return generate(self.engine, prompts, self.sampling, range(len(prompts)))

    def gap(self, rollouts=None):
        """The largest difference, for any token, between the engine's log-prob and the policy's."""
        return max(
            (self.policy_logps(rollout.prompt, drawn.ids, drawn.support_ids) - torch.tensor(drawn.rollout_logps))
            .abs()
            .max()
            .item()
            for rollout in rollouts or self.generate()
            for drawn in rollout.completions
        )

    @torch.no_grad()
    def policy_logps(self, prompt, ids, support_ids=None):
        row = torch.tensor([prompt.ids + ids])
        inputs = dict(prompt.vision)
        if "image_grid_thw" in inputs or self.bidirectional_images:
            name = "token_type_ids" if self.model.config.model_type == "gemma3" else "mm_token_type_ids"
            inputs[name] = (row == self.model.config.image_token_id).int()
        logits = self.model(input_ids=row, **inputs).logits[0, len(prompt.ids) - 1 : -1] / self.sampling.temperature
        logits[:, list(self.sampling.banned_ids)] = -torch.inf
        for at, support in enumerate([] if support_ids is None else support_ids):
            logits[at, ~torch.isin(torch.arange(logits.size(1)), support)] = -torch.inf
        return logits.log_softmax(-1)[range(len(ids)), ids]


def like_a_gpu(monkeypatch, runner=False):
    """For the engines that start from now on."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("like_a_gpu")), prepend=os.pathsep)
    monkeypatch.setenv("LIKE_A_GPU", "runner" if runner else "sleep")


def engine_processes(parent=None):
    """The engines that descend from a process, by default this one."""
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if "vlm_grpo.engines.vllm.server" in process.cmdline():
                found.append(process)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=60, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return found


def drawn_ids(rollouts):
    return [[completion.ids for completion in rollout.completions] for rollout in rollouts]
