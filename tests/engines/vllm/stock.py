"""Serves exports as a user would, with nothing of ours: python stock.py JOBS RESULTS. One process serves them all."""

import gc
import pickle
import sys
from pathlib import Path

from transformers import AutoConfig
from vllm import LLM, ModelRegistry, SamplingParams


def serve(folder, dtype, chats):
    [name] = AutoConfig.from_pretrained(folder).architectures  # or vLLM would import it in one more process
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    limits = {"max_model_len": 512, "limit_mm_per_prompt": {"image": 1, "video": 0}, "enforce_eager": True}
    llm = LLM(folder, dtype=dtype, distributed_executor_backend="uni", kv_cache_memory_bytes=2**25, **limits)
    outputs = llm.chat(chats, SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True))
    llm.llm_engine.engine_core.shutdown()
    drawn = [zip(each.outputs[0].token_ids, each.outputs[0].logprobs, strict=True) for each in outputs]
    return [
        (each.prompt_token_ids, [(token, top[token].logprob) for token, top in tokens])
        for each, tokens in zip(outputs, drawn, strict=True)
    ]


if __name__ == "__main__":
    gc.disable()
    results, gc.collect = {}, lambda *_: 0  # vLLM's own collections would take most of the time
    for kind, job in pickle.loads(Path(sys.argv[1]).read_bytes()).items():
        results[kind] = serve(*job)
    Path(sys.argv[2]).write_bytes(pickle.dumps(results))
