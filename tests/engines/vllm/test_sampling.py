"""What an engine with vLLM's sampling mask is asked for, and how its outputs are read."""

from dataclasses import replace

import pytest

from tests.engines.vllm.rig import needs_vllm
from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.launch import llm_arguments
from vlm_grpo.engines.vllm.messages import Request
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.records import Sampling

pytestmark = [needs_vllm, pytest.mark.slow]
SAMPLING = Sampling(1, 2, (9,), top_k=3, with_support=True)


def test_a_gpu_engine_returns_masks_and_every_request_suits_that():
    from vllm.engine.arg_utils import EngineArgs

    from vlm_grpo.engines.vllm.sampling import sampling_params

    arguments = llm_arguments(VLLMSettings(with_support=True), Blueprint("A", False, "bfloat16"), on_gpu=True)
    assert arguments["return_sampling_mask"] and arguments.keys() <= EngineArgs.__dataclass_fields__.keys()
    request = Request("Row 0", [1], [1], [], SAMPLING, 0)
    greedy = replace(request, sampling=replace(SAMPLING, temperature=0))
    asked = [sampling_params(each, has_mask=True) for each in (request, greedy)]
    assert [(each.temperature, each.top_k, each.logprobs) for each in asked] == [(1, 3, 0), (1, 1, 0)]


def test_a_mask_becomes_padded_support_ids():
    from vllm.logprobs import FlatLogprobs, Logprob
    from vllm.outputs import CompletionOutput, RequestOutput, SamplingMask, WeightVersionSpan

    from vlm_grpo.engines.vllm.sampling import completions_of

    logprobs = FlatLogprobs()
    logprobs.extend([{4: Logprob(-0.5)}, {9: Logprob(0.0)}])
    sampled = CompletionOutput(0, "", [4, 9], None, logprobs, sampling_mask=SamplingMask([[2, 4, 7], [9]]))
    sampled.weight_versions = [WeightVersionSpan("3", 0, 1), WeightVersionSpan("4", 1, len(sampled.token_ids))]
    [completion] = completions_of(RequestOutput("0", None, [1], None, [sampled], True), SAMPLING)
    assert completion.support_ids.tolist() == [[2, 4, 7], [9, -1, -1]] and completion.rollout_logps == [-0.5, 0.0]
