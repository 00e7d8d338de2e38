"""Stored `training_args.bin` files name the config's class by this path (version 1) and by `.grpo` (version 2)."""

from vlm_grpo.config.grpo import VLMGRPOConfig as VLMGRPOConfig
