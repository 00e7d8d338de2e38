import inspect
from dataclasses import fields
from fnmatch import filter as matching
from types import SimpleNamespace

import pytest
from trl import GRPOConfig

from tests.training.fixtures import make_trainer
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.config.inherited import INHERITED
from vlm_grpo.config.machine import keep_to_one_gpu
from vlm_grpo.errors import ConfigError
from vlm_grpo.training.sft.config import VLMSFTConfig

DIVISORS = "per_device_train_batch_size gradient_accumulation_steps num_generations steps_per_generation"
VLLM = {"use_vllm": True}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"per_device_train_batch_size": 6},
            "6 completions.*--per_device_train_batch_size 8 or --gradient_accumulation_steps 4",
        ),
        ({"per_device_train_batch_size": 4, "steps_per_generation": 2}, "not whole groups of num_generations=8"),
        ({"generation_batch_size": 20}, "--generation_batch_size 16"),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 3}, "--steps_per_generation 4"),
        (VLLM | {"vllm_mode": "server"}, "one of: dedicated, colocate"),
        (VLLM | {"top_p": 0.9}, "Add --top_k 512"),
        (VLLM | {"generation_kwargs": {"suppress_tokens": list(range(2000))}}, "at most 1,021"),
        ({"max_tokens_per_micro_batch": "many"}, "a number or `auto`"),
        (VLLM | {"vllm_max_model_length": 1000}, "under max_prompt_length"),
        ({"overlap_rollouts": True}, "needs --use_vllm true"),
        ({"max_staleness": 0}, "needs --use_vllm true"),
        ({"use_vllm": True, "max_staleness": 2, "vllm_mode": "colocate"}, "--vllm_mode dedicated"),
        ({"use_vllm": True, "max_staleness": -1}, "0 or more"),
        ({"use_vllm": True, "max_staleness": 2, "steps_per_generation": 4}, "--max_staleness 7"),
        ({"use_vllm": True, "vllm_recompute_after_sync": True}, "without --max_staleness"),
        ({"vllm_data_parallel_size": 2}, "Add --use_vllm true"),
        ({"top_entropy_quantile": 0.2, "max_tokens_per_micro_batch": 99}, "Drop one of the two"),
        ({"generation_kwargs": {"num_beams": 2}}, "not num_beams"),
        ({"cache_implementation": "static"}, "own cache"),
        ({"pad_to_multiple_of": 64}, "no padding"),
        ({"auto_find_batch_size": True}, "not supported"),
        ({"loss_type": "ppo"}, "one of: grpo"),
        ({"temperature": 0.0}, "above 0"),
        ({"num_generations": 1}, "at least 2"),
        ({"question_template": "no slot"}, "must contain {question}"),
        ({"deepspeed": "zero3"}, "needs a launcher.*torchrun --nproc_per_node N -m vlm_grpo"),
        *(({name: 0}, f"{name}=0 cannot work") for name in DIVISORS.split()),
        ({"gradient_checkpointing_kwargs": '{"every_n_layers": 0}'}, "every_n_layers=0"),
        (VLLM | {"vllm_engine_kwargs": {"gpu_memory_utilization": "most"}}, "above 0 and at most 1"),
        ({"deepspeed": "zero4"}, "zero2, zero3, zero3_offload"),
        ({"deepspeed": "zero3", "use_cpu": True}, "silently turn DeepSpeed off"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_with_the_remedy(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        VLMGRPOConfig(str(tmp_path), **flags)


@pytest.mark.parametrize(
    "flags", [{"gradient_accumulation_steps": 0}, {"gradient_checkpointing_kwargs": {"every_n_layers": 0}}]
)
def test_sft_refuses_a_divisor_of_zero_too(tmp_path, flags):
    with pytest.raises(ConfigError, match="=0 .*cannot work"):
        VLMSFTConfig(str(tmp_path), **flags)


def test_deepspeed_none_is_off_unless_the_launcher_turns_it_on(tmp_path, monkeypatch):
    assert VLMGRPOConfig(str(tmp_path), deepspeed="none").deepspeed_plugin is None
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(ConfigError, match="cannot turn off"):
        VLMGRPOConfig(str(tmp_path), deepspeed="none")


def test_defaults_differ_from_trls_only_where_the_docs_say():
    ours = {field.name: field.default for field in fields(VLMGRPOConfig)}
    assert {field.name for field in fields(GRPOConfig) if ours[field.name] != field.default} == {
        "vllm_mode",
        "vllm_gpu_memory_utilization",
        "vllm_importance_sampling_mode",
        "per_device_eval_batch_size",
        "logging_steps",
        *("per_device_train_batch_size", "gradient_accumulation_steps", "max_completion_length"),
        *("learning_rate", "lr_scheduler_type", "save_steps"),
        *("eval_strategy", "eval_on_start", "load_best_model_at_end"),
    }
    refused = [pattern for names, rule in INHERITED.items() if rule.unsupported for pattern in names.split()]
    assert refused and all(matching(ours, pattern) for pattern in refused)


def test_a_lone_process_keeps_to_the_first_of_several_gpus():
    args = SimpleNamespace(n_gpu=8, model_init_kwargs={"dtype": "bfloat16"})
    keep_to_one_gpu(args)
    assert args._n_gpu == 1 and args.model_init_kwargs == {"device_map": None, "dtype": "bfloat16"}
    assert "return self._n_gpu" in inspect.getsource(GRPOConfig.n_gpu.fget)


def test_tools_with_a_rollout_func_and_a_stock_config_are_refused(tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="its own turns"):
        make_trainer(tiny_model("text"), tmp_path, keywords={"tools": ["zoom"]})
    with pytest.raises(ConfigError, match="Build a VLMGRPOConfig"):
        VLMGRPOTrainer(tiny_model("text"), "math", GRPOConfig(str(tmp_path), bf16=False))
