"""Faults of the installation, found before the model is loaded."""

import os
import re
import shutil
from importlib import metadata

import transformers
from packaging.specifiers import SpecifierSet
from transformers import TrainingArguments, integrations
from transformers.modeling_flash_attention_utils import FLASH_ATTENTION_COMPATIBILITY_MATRIX
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.trainer_optimizer import _BITSANDBYTES_OPTIMIZERS
from transformers.utils import is_bitsandbytes_available, is_kernels_available

from vlm_grpo.errors import ConfigError

TRANSFORMERS = ">=5.19,<5.20"  # as in setup.cfg
TRACKER_CHECKS = {"azure_ml": "azureml", "comet_ml": "comet", "flyte": "flytekit"}  # Transformers' other names for them
TRACKER_PACKAGES = {"azure_ml": "azureml-sdk", "dagshub": "dagshub mlflow", "flyte": "flytekit"}


def preflight(args: TrainingArguments, attention: str | dict[str, str] | None = None) -> None:
    """For `train` and `sft`. `attention` is the `attn_implementation` with which the model will be loaded."""
    _check_transformers(transformers.__version__)
    if args.max_steps <= 0 and args.num_train_epochs <= 0:
        raise ConfigError("num_train_epochs is 0, so there is nothing to do. Raise it, or pass --max_steps.")
    if os.path.isfile(args.output_dir):
        raise ConfigError(f"output_dir is {args.output_dir}, which is a file. Give a folder.")
    if args.optim in _BITSANDBYTES_OPTIMIZERS:
        check_bitsandbytes(f"optim={args.optim.value}")
    for tracker in args.report_to:
        _check_tracker(tracker)
    for name in attention.values() if isinstance(attention, dict) else [attention]:
        _check_attention(name, on_gpu=args.device.type != "cpu")
    if args.device.type == "cuda":
        _check_compiler()


def check_bitsandbytes(user: str) -> None:
    if not is_bitsandbytes_available():
        raise ConfigError(f"{user} needs a package that is not installed. Run: pip install bitsandbytes")


def check_wandb_login(args: TrainingArguments) -> None:
    """For the commands only: a program may still log in, or open its own run, after it has built the trainer."""
    if "wandb" not in args.report_to or args.process_index != 0:
        return
    import wandb  # an extra

    try:
        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login(verify=False)  # asks for a key if there is a terminal
    except wandb.errors.UsageError as error:
        raise ConfigError(
            f"report_to=wandb cannot log in ({error}). Run `wandb login`, or set WANDB_API_KEY. Or set "
            "WANDB_MODE=offline to keep wandb's log on disk."
        ) from error


def _check_transformers(version: str) -> None:
    if not SpecifierSet(TRANSFORMERS).contains(version, prereleases=True):
        raise ConfigError(
            f"Transformers {version} is installed, and vlm-grpo needs {TRANSFORMERS}. Other versions can train on the "
            f"wrong inputs with no error: 5.17 ignores a frozen vision encoder's images. Run: pip install "
            f"'transformers{TRANSFORMERS}'"
        )


def _check_tracker(name: str) -> None:
    if name not in integrations.INTEGRATION_TO_CALLBACK:
        known = ", ".join(sorted(integrations.INTEGRATION_TO_CALLBACK))
        raise ConfigError(f"report_to={name!r} is not a tracker. Use none, or one of: {known}.")
    is_installed = getattr(integrations.integration_utils, f"is_{TRACKER_CHECKS.get(name, name)}_available", None)
    if is_installed and not is_installed():
        raise ConfigError(
            f"report_to={name} needs a package that is not installed. Run: pip install "
            f"{TRACKER_PACKAGES.get(name, name)}. Or pass --report_to none: the run log and the report need no tracker."
        )


def _check_attention(name: str | None, on_gpu: bool) -> None:
    remedy = "Or drop attn_implementation: the default needs no package."
    if name is None or name == "eager":
        return
    if "/" in name:
        if not is_kernels_available():
            raise ConfigError(f"attn_implementation={name} is a Hub kernel. Run: pip install kernels. {remedy}")
        return
    if name not in ALL_ATTENTION_FUNCTIONS.valid_keys():
        known = ", ".join(["eager", *(key for key in ALL_ATTENTION_FUNCTIONS.valid_keys() if "|" not in key)])
        raise ConfigError(f"attn_implementation={name!r} is not known. Use one of: {known}.")
    if match := re.fullmatch(r"flash_attention_(\d)", name):
        version = int(match[1])
        installed = FLASH_ATTENTION_COMPATIBILITY_MATRIX[version]["general_availability_check"]()
        if not (installed or is_kernels_available()):  # Transformers can fetch it as a Hub kernel
            package = "flash-attn" if version == 2 else f"flash-attn-{version}"
            needs = "which is not installed" if on_gpu else "and a GPU"
            raise ConfigError(f"attn_implementation={name} needs the {package} package, {needs}. Install it. {remedy}")


def _check_compiler() -> None:
    """Triton builds a small C module when it first runs, and the output layer's kernel is written in Triton."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if any(metadata.distributions(name="triton")) and not has_compiler:
        raise ConfigError(
            "Triton needs a C compiler on a GPU, and there is none. Install gcc and Python's headers (on Ubuntu: "
            "apt install gcc python3-dev), or set CC."
        )
