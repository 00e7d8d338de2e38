"""On PYTHONPATH, this makes vLLM's CPU build behave in an engine's process as it does on a GPU.

A deep sleep destroys the weights. LIKE_A_GPU=runner adds the V2 runner and async scheduling, in Triton's interpreter.
"""

import os
import sys


def use_the_gpu_runner():
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    from triton.backends import backends

    backends["cpu"] = backends["nvidia"]
    import vllm.triton_utils  # noqa: F401

    del backends["cpu"]
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config

    def check_and_schedule_ahead(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(check_and_schedule_ahead)
    from vllm.model_executor.models import qwen3_vl

    kernel = qwen3_vl.triton_pos_embed_interpolate

    def in_float32(table, *arguments):
        """The interpreter multiplies the bits of bfloat16 values as integers, which gives NaN."""
        return kernel(table.float(), *arguments[:-1], table.float().dtype).to(arguments[-1])

    qwen3_vl.triton_pos_embed_interpolate = in_float32


def quantise_to_fp8():
    """The CPU build has PyTorch's FP8 matrix product, and lacks only the operator that rounds the weights."""
    import torch
    from vllm import _custom_ops

    def scaled_fp8_quant(weight, scale):
        print("Rounded to FP8")
        return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    _custom_ops.scaled_fp8_quant = scaled_fp8_quant


def sleep_for_real():
    import torch
    from vllm.v1.worker.cpu_worker import CPUWorker

    @torch.inference_mode()
    def sleep(worker, level=1):
        config, model = worker.vllm_config, worker.get_model()
        print(f"Sleep of level {level}, async scheduling {config.scheduler_config.async_scheduling}")
        print("Head:", *{module.head_dtype for module in model.modules() if hasattr(module, "head_dtype")})
        for tensor in [*model.parameters(), *getattr(model, "deepstack_input_embeds", ())] if level == 2 else []:
            tensor.normal_()

    CPUWorker.sleep = sleep


if "vlm_grpo.engines.vllm.server" in sys.orig_argv:
    if os.environ["LIKE_A_GPU"] == "runner":
        use_the_gpu_runner()
    sleep_for_real()
    quantise_to_fp8()
