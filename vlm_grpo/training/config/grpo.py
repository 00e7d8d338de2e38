from vlm_grpo.config.grpo import VLMGRPOConfig as VLMGRPOConfig
