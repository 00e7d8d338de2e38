"""The rehearsal runs only on a GPU, so here it is turned on for the CPU, and given what a GPU would measure."""

import shutil
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests import tiny
from tests.launching import Launch, flags, free_port, write_rows
from tests.planning.published import SEVEN_B, THREE_B, config_folder
from tests.training.fixtures import GROUP, assert_close, gradients, make_trainer, stock_rows
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.cli import main
from vlm_grpo.engines.hf.engine import MAX_ROWS
from vlm_grpo.errors import ConfigError, TrainingError
from vlm_grpo.planning.disk import checkpoint_bytes
from vlm_grpo.planning.memory import AUTO_MARGIN, FRAGMENTATION, pass_bytes
from vlm_grpo.planning.model import empty_model
from vlm_grpo.planning.run import GIB, Run, Zero
from vlm_grpo.training import fitting


@pytest.fixture
def rehearsing(monkeypatch):
    def turn_on(measure=lambda work: work() or 0):
        monkeypatch.setattr(fitting, "REHEARSING_DEVICES", ("cpu",))
        monkeypatch.setattr(fitting, "peak_rise", measure)

    return turn_on


@pytest.fixture
def memory(monkeypatch):
    def set_to(size):
        monkeypatch.setattr("vlm_grpo.planning.run.device_memory", lambda *_: size)
        monkeypatch.setattr(fitting.psutil, "swap_memory", lambda: SimpleNamespace(total=0))

    return set_to


def test_a_run_that_cannot_fit_is_refused_with_no_weights_read(tmp_path, memory):
    memory(60 * GIB)
    with pytest.raises(ConfigError, match=r"take at least 116\.\d GiB per rank.*It fits with: .*--use_peft true"):
        VLMGRPOTrainer(config_folder(SEVEN_B, tmp_path), "format", VLMGRPOConfig(str(tmp_path)), stock_rows())


@pytest.mark.parametrize(("share", "obstacle"), [(0.6, "vLLM takes 47.5 GiB"), (0.5, None), (0.05, "its weights")])
def test_a_sleeping_engine_must_fit_beside_the_optimiser(share, obstacle, tmp_path):
    engine = {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True}
    args = VLMGRPOConfig(str(tmp_path), beta=0.01, vllm_gpu_memory_utilization=share, **engine)
    gpus = {"ranks": 2, "on_gpu": True, "device_memory": 79.2 * GIB, "deepspeed": Zero(3), "mixed_precision": True}
    found = fitting._obstacle(Run.of(args, empty_model(config_folder(THREE_B, tmp_path)), **gpus))
    assert obstacle in found if obstacle else found is None


def on_gpus(tmp_path, gib, flags, **known):
    args = VLMGRPOConfig(str(tmp_path), **flags)
    known |= {"on_gpu": True, "device_memory": gib * GIB, "mixed_precision": True}
    return Run.of(args, empty_model(config_folder(THREE_B, tmp_path)), **known)


def test_the_share_in_the_engines_keywords_is_the_one_that_must_fit(tmp_path):
    engine = {"use_vllm": True, "vllm_mode": "colocate", "vllm_engine_kwargs": {"gpu_memory_utilization": 0.95}}
    run = on_gpus(tmp_path, 80, engine, ranks=2, deepspeed=Zero(3))
    assert "vLLM takes 76.0 GiB" in fitting._obstacle(run)
    advice = fitting._advice(run)
    assert "--vllm_engine_kwargs" in advice and "`vlm-grpo plan --ranks 2 --deepspeed zero3`" in advice


def test_advice_names_what_its_flags_need_and_no_flag_that_would_be_refused(tmp_path):
    batch = {"gradient_accumulation_steps": 16}
    advice = fitting._advice(on_gpus(tmp_path, 16, batch))
    assert "--deepspeed" in advice and "torchrun --nproc_per_node 1 -m vlm_grpo" in advice
    assert "--use_vllm true" in advice and "launch/install.sh vllm" in advice
    assert "--use_vllm true" not in fitting._advice(on_gpus(tmp_path, 16, batch | {"top_p": 0.9}))


@pytest.mark.slow
def test_auto_shrinks_with_the_memory_and_keeps_the_gradient(tiny_model, tmp_path, memory, caplog):
    def train(**settings):
        trainer = make_trainer(tiny_model(), tmp_path, overwrite_output_dir=True, **settings)
        return trainer, gradients(trainer)

    _, wanted = train()
    roomy, _ = train(max_tokens_per_micro_batch="auto")
    assert "tight" not in caplog.text
    memory(roomy.fitting.memory.resident + roomy.fitting.memory.activations * 0.7)
    small, found = train(max_tokens_per_micro_batch="auto")
    assert small.passes.token_budget < roomy.passes.token_budget and "tight" not in caplog.text
    assert_close(found, wanted)
    train()
    assert "Memory is tight" in caplog.text and "It fits with: --max_tokens_per_micro_batch auto" in caplog.text


@pytest.mark.slow
def test_the_transformers_engine_decodes_only_as_many_groups_at_once_as_fit(tiny_model, tmp_path, memory, monkeypatch):
    monkeypatch.setattr(fitting, "_obstacle", lambda run: None)  # the tiny model's gradients may outweigh its cache

    def train():
        flags = {"max_tokens_per_micro_batch": "auto", "overwrite_output_dir": True}
        trainer = make_trainer(tiny_model(), tmp_path, keywords={"rollout_func": None}, **flags)
        with patch.object(trainer.engine.engine, "_decode", wraps=trainer.engine.engine._decode) as decode:
            trainer.train()
        return trainer.fitting.memory, [len(call.args[0]) for call in decode.call_args_list]

    roomy, groups = train()
    assert groups == [4] and roomy.engine.rows == MAX_ROWS // GROUP * GROUP
    memory((roomy.between_updates + 0.6 * roomy.engine.total * (1 + FRAGMENTATION)) / (1 - AUTO_MARGIN))
    small, groups = train()
    assert groups == [2, 2] and small.engine.rows == 2 * GROUP


@pytest.mark.slow
def test_checkpoints_that_cannot_fit_the_disk_are_refused_and_the_remedy_fits(tiny_model, tmp_path, monkeypatch):
    def used():
        return sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())

    def build(**settings):
        settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 6, "optim": "adamw_torch"} | settings
        return make_trainer(tiny_model(), tmp_path, **settings)

    first = build(max_steps=1)
    first.train()
    each, peaks = used(), []
    assert checkpoint_bytes(first.fitting.run) == pytest.approx(each, rel=0.05)
    size = 3.8 * each
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=size, free=size - used()))
    for how in ({"overwrite_output_dir": True}, {"resume_from_checkpoint": "auto"}):
        with pytest.raises(ConfigError, match="Pass --save_total_limit 2,"):
            build(**how).train()
    assert used() == each  # the earlier run is still there

    trainer, remove = build(overwrite_output_dir=True, save_total_limit=2), shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda *words, **options: peaks.append(used()) or remove(*words, **options))
    trainer.train()
    assert 2.9 * each < max(peaks) < size
    build(resume_from_checkpoint="auto", max_steps=7).train()  # with no limit, but only one more save to make
    size = each
    with pytest.raises(ConfigError, match=r"GB\. Make room on that disk"):
        build(overwrite_output_dir=True).train()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_sft_is_refused_a_disk_that_is_just_too_small_for_all_that_it_writes(lora, tiny_model, tmp_path, capsys):
    settings = {"dataset_name": write_rows(tmp_path), "per_device_train_batch_size": 3, "num_train_epochs": 2}
    settings |= {
        "model_name_or_path": tiny_model(),
        "question_template": "{question}",
        "save_steps": 1,
        "use_peft": lora,
    }

    def sft(name, room):
        with patch.object(shutil, "disk_usage", return_value=SimpleNamespace(total=room, free=room)):
            return main(["sft", *flags(output_dir=tmp_path / name, **settings)])

    assert sft("roomy", GIB) == 0
    used = sum(
        path.stat().st_size for path in (tmp_path / "roomy").rglob("*") if path.suffix in (".safetensors", ".pt")
    )
    assert sft("tight", 0.9 * used) == 1 and "Pass --save_total_limit" in capsys.readouterr().err
    assert not list((tmp_path / "tight").glob("checkpoint-*"))
    assert sft("tight", 1.1 * used) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": GROUP},
        {"max_tokens_per_micro_batch": 150, "freeze_vision_tower": True},
        {"share_prompt": False},
    ],
)
def test_the_rehearsal_is_the_largest_micro_batch_and_changes_no_result(settings, tmp_path, rehearsing, monkeypatch):
    model = tiny.save("qwen2_vl", tmp_path / "model", text={"attention_dropout": 0.2})

    def train():
        trainer = make_trainer(model, tmp_path / "run", overwrite_output_dir=True, optim="adamw_torch", **settings)
        sizes, scores = [], trainer.passes.scores

        def counted(*arguments, **options):
            sizes.append(trainer.passes.tokens(arguments[2]))
            return scores(*arguments, **options)

        monkeypatch.setattr(trainer.passes, "scores", counted)
        trainer.train()
        return list(trainer.model.parameters()), sizes

    wanted, real = train()
    rehearsing()
    found, (rehearsed, *rest) = train()
    assert rest == real and rehearsed >= max(real) - 2  # the plan counts each prompt's last token twice
    assert all(map(torch.equal, found, wanted))


@pytest.fixture
def begin_on_a_gpu(tiny_model, tmp_path, rehearsing, memory, monkeypatch):
    """Starts a run whose micro-batches take `times` the estimate, on a GPU with `room` times as much for them."""
    monkeypatch.setattr(Run, "of", partial(Run.of, on_gpu=True))
    monkeypatch.setattr("vlm_grpo.planning.memory.CUDA_RESERVE", 0)
    monkeypatch.setattr(fitting, "LEAST_RESERVE", 0)

    def begin(times, room, **settings):
        def measure(work):
            work()
            spared.append(sum(not layer.gradient_checkpointing for layer in trainer.model.get_decoder().layers))
            run = replace(planned.run, spared_layers=spared[-1], activation_scale=1)
            return planned.memory.gradients + times * pass_bytes(run, planned.memory.batch)

        rehearsing(measure)
        memory(GIB)
        roomy = make_trainer(tiny_model(), tmp_path, **settings).fitting.memory
        memory((roomy.resident + 1.15 * room * roomy.activations) / 0.9)
        trainer, spared = make_trainer(tiny_model(), tmp_path, **settings), []
        planned, before = trainer.fitting, trainer.fitting.memory
        trainer.model.gradient_checkpointing_enable()
        planned.on_train_begin(trainer.args, trainer.state, trainer.control)
        kept = sum(not layer.gradient_checkpointing for layer in trainer.model.get_decoder().layers)
        return before, spared, kept, trainer.passes.token_budget

    return begin


def test_auto_spares_layers_after_rehearsing_with_half_of_them_and_then_with_all(begin_on_a_gpu):
    planned, rehearsed, kept, budget = begin_on_a_gpu(1, 1.01, max_tokens_per_micro_batch="auto")
    assert planned.spared_layers == kept == 2 and rehearsed == [1, 2] and budget == planned.budget


def test_a_rehearsal_that_takes_more_than_planned_recomputes_layers_and_lowers_auto(begin_on_a_gpu):
    planned, rehearsed, kept, budget = begin_on_a_gpu(2, 1.01, max_tokens_per_micro_batch="auto")
    assert planned.spared_layers == 2 and rehearsed == [1, 0] and kept == 0 and budget < planned.budget


def test_a_measured_pass_that_leaves_no_room_for_the_optimiser_is_refused(begin_on_a_gpu):
    begin_on_a_gpu(1, 1.01)
    with pytest.raises(ConfigError, match="as measured.*It fits with: --max_tokens_per_micro_batch auto"):
        begin_on_a_gpu(2, 1.01)


def test_a_rehearsal_that_runs_out_of_memory_stops_the_run_with_a_remedy(tiny_model, tmp_path, rehearsing):
    def overflow(work):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    rehearsing(overflow)
    trainer = make_trainer(tiny_model(), tmp_path)
    with pytest.raises(TrainingError, match=r"--max_tokens_per_micro_batch \d+"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.slow
def test_the_rehearsal_changes_no_result_on_two_ranks(tiny_model, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    launcher += flags(nproc_per_node=2, master_addr="127.0.0.1", master_port=free_port())
    with Launch([*launcher, "-m", "tests.training.rehearsed", tiny_model(), tmp_path], tmp_path / "log") as job:
        job.succeed()
    assert job.output.count("the same weights") == 2 * 4
