import configparser

import pytest
import torch
import transformers
from transformers.integrations import INTEGRATION_TO_CALLBACK, integration_utils

from tests.launching import ROOT, flags, free_port, write_rows
from tests.training.fixtures import stock_rows
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.cli import main
from vlm_grpo.errors import ConfigError
from vlm_grpo.training import preflight

NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel may be installed")


@pytest.mark.parametrize("command", ["train", "sft"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"report_to": "wandb"}, "pip install wandb"),
        ({"attn_implementation": "flash"}, "eager"),
        ({"optim": "adamw_8bit"}, "pip install bitsandbytes"),
        ({"load_in_4bit": True, "use_peft": True}, "pip install bitsandbytes"),
        ({"learning_rate": -0.1}, "it must be 0 or more"),
        pytest.param({"attn_implementation": "flash_attention_2"}, "flash-attn package", marks=NO_GPU),
    ],
)
def test_what_is_missing_is_named_before_the_model_is_read(command, settings, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(integration_utils, "is_wandb_available", lambda: False)
    monkeypatch.setattr(preflight, "is_bitsandbytes_available", lambda: False)
    paths = flags(model_name_or_path=tmp_path, dataset_name=write_rows(tmp_path), output_dir=tmp_path / "out")
    assert main([command, *paths, *flags(**settings)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("remedy", [{}, {"WANDB_MODE": "offline"}, {"WANDB_API_KEY": "0" * 40}], ids=str)
def test_wandb_needs_a_login_before_the_model_is_read(remedy, tmp_path, monkeypatch, capsys):
    import wandb

    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    local = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))
    local |= {"NETRC": str(tmp_path / "netrc"), "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    for name, value in (local | {"WANDB_ERROR_REPORTING": "false"} | remedy).items():
        monkeypatch.setenv(name, value)
    paths = flags(model_name_or_path=tmp_path, dataset_name=write_rows(tmp_path), output_dir=tmp_path / "out")
    wandb.teardown()  # it reads the environment once
    try:
        assert main(["train", *paths, "--report_to", "wandb"]) == 1
    finally:
        wandb.teardown()
    assert ("config.json" if remedy else "set WANDB_API_KEY") in capsys.readouterr().err


def test_an_old_transformers_is_refused_in_python_too(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight.transformers, "__version__", "5.17.0")
    with pytest.raises(ConfigError, match=r"Transformers 5\.17\.0 is installed"):
        VLMGRPOTrainer(str(tmp_path), "format", VLMGRPOConfig(str(tmp_path)), stock_rows())


def test_the_tables_agree_with_setup_cfg_and_with_transformers():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert f"transformers{preflight.TRANSFORMERS}" in setup["options"]["install_requires"].split()
    checks = {preflight.TRACKER_CHECKS.get(name, name) for name in INTEGRATION_TO_CALLBACK} - {"kubeflow"}
    assert all(hasattr(integration_utils, f"is_{check}_available") for check in checks), transformers.__version__


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "sft"])
def test_slips_that_would_waste_a_run_are_named(command, tiny_model, tmp_path, capsys, caplog):
    def run(kind="qwen2_vl", **settings):
        usual = {"dataset_name": write_rows(tmp_path), "output_dir": tmp_path / "out"}
        return main([command, *flags(model_name_or_path=tiny_model(kind), **usual | settings)]), capsys.readouterr().err

    status, said = run(output_dir=write_rows(tmp_path))
    assert status == 1 and "which is a file" in said
    status, said = run(num_train_epochs=0)
    assert status == 1 and "num_train_epochs is 0" in said
