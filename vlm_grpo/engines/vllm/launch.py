"""What an engine's process starts from: its environment, its model's config and the arguments of `vllm.LLM`."""

import json
import os
from pathlib import Path
from typing import Any

import vlm_grpo
from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.inputs import media_arguments
from vlm_grpo.engines.vllm.messages import MODEL
from vlm_grpo.engines.vllm.settings import VLLMSettings

LOAD_FORMAT = "vlm_grpo_dummy"
QUANTIZATIONS = {None: None, "fp8": "fp8_per_tensor"}  # as vLLM names those that it applies to the weights it is sent
# With these, vLLM would try to join the trainer's process group.
LAUNCHER_NAMES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"}
LAUNCHER_PREFIXES = ("MASTER_", "TORCHELASTIC_", "ACCELERATE_", "ROLE_")


def engine_environment(gpus: list[str], folder: Path) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in LAUNCHER_NAMES and not name.startswith(LAUNCHER_PREFIXES)
    }
    # Trainers often set expandable segments. They break vLLM's sleep, and its tensor-parallel CUDA graphs.
    inherited.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    inherited.pop("PYTORCH_ALLOC_CONF", None)
    if inherited.get("VLLM_LOGGING_LEVEL") == "ERROR":  # TRL sets it, to keep vLLM off a terminal that ours never sees
        del inherited["VLLM_LOGGING_LEVEL"]
    defaults = {"VLLM_NO_USAGE_STATS": "1", "TOKENIZERS_PARALLELISM": "false"}
    # By default this cache follows TMPDIR, and would go with the engine's folder.
    defaults["TORCHINDUCTOR_CACHE_DIR"] = str(folder.parent / f"torchinductor_{os.getuid()}")
    if not gpus:  # compiling takes minutes on a CPU
        defaults |= {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    package_root = str(Path(vlm_grpo.__file__).parent.parent)
    fixed = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "PYTHONPATH": os.pathsep.join(filter(None, [inherited.get("PYTHONPATH"), package_root])),
        "PYTHONUNBUFFERED": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine already has a process to itself
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TMPDIR": str(folder),  # so that vLLM's own files and sockets go when the folder does
        "VLLM_RPC_BASE_PATH": str(folder),
    }
    return defaults | inherited | fixed


def fit_config(model_folder: Path, blueprint: Blueprint, settings: VLLMSettings) -> None:
    """Make the saved config say what the trainer's model really computes."""
    path = model_folder / "config.json"
    config = json.loads(path.read_text())
    config["architectures"] = [blueprint.architecture]  # a model that was never saved names none
    text = config.get("text_config") or config
    # An adapter on the head or on the embedding unties them, whatever the checkpoint's config says.
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = blueprint.tied
    # Transformers computes plain RoPE for any position; vLLM reads a table of this length.
    if (text.get("rope_parameters") or {}).get("rope_type") == "default" and "max_position_embeddings" in text:
        text["max_position_embeddings"] = max(text["max_position_embeddings"], settings.max_model_length)
    if blueprint.vision:
        config["vision_config"] |= blueprint.vision
    if settings.float32_head:  # vLLM builds a vision model's head from the text config, which hf_overrides misses
        config["head_dtype"] = text["head_dtype"] = "float32"
    config.pop("quantization_config", None)  # the weights arrive as plain floats
    path.write_text(json.dumps(config))


def llm_arguments(settings: VLLMSettings, blueprint: Blueprint, on_gpu: bool) -> dict[str, Any]:
    # Only vLLM's V2 runner, which needs a GPU, has the sampling mask. Elsewhere the top log-probs give the same.
    has_mask = on_gpu and os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0"
    support = {"return_sampling_mask": True} if has_mask else {"max_logprobs": -1}
    return {
        "model": MODEL,  # relative to the engine's folder: the path is part of the key of vLLM's compile cache
        "runner": "generate",
        "load_format": LOAD_FORMAT,  # the first sync sends every weight, so no checkpoint is read
        "dtype": blueprint.dtype,
        "max_model_len": settings.max_model_length,
        **media_arguments(settings),
        "enable_prefix_caching": True,
        "logprobs_mode": "processed_logprobs",  # raw ones are wrong at any temperature but 1
        "generation_config": "vllm",
        "tensor_parallel_size": settings.tensor_parallel_size,
        "distributed_executor_backend": "mp" if settings.tensor_parallel_size > 1 else "uni",
        "worker_extension_cls": "vlm_grpo.engines.vllm.worker.WeightReceiver",
        "gpu_memory_utilization": settings.memory_share,
        "enable_sleep_mode": settings.sleep and on_gpu,
        "enforce_eager": not on_gpu,
        "kv_cache_memory_bytes": None if on_gpu else 2**30,  # on a CPU, vLLM would take most of the machine's memory
        "model_impl": settings.model_impl,
        "trust_remote_code": settings.trust_remote_code,
        "seed": settings.seed,
        "max_num_seqs": settings.max_num_seqs,
        "quantization": QUANTIZATIONS[settings.quantization],
        **blueprint.lora,
        **(support if settings.with_support else {}),
    } | settings.engine_kwargs
