# The on-policy distillation run of awesome-perception-aware-rlvr, with no reward. 4 ranks, each with its own vLLM.
# Its teacher was the 4B model after GRPO on the same data, so give the folder of such a run.
model_name_or_path: Qwen/Qwen3-VL-2B-Instruct
teacher_model_name_or_path: Qwen/Qwen3-VL-4B-Instruct
dataset_name: PAPOGalaxy/PAPO_ViRL39K_train
eval_dataset_name: mmk12=PAPOGalaxy/PAPO_MMK12_test
output_dir: runs/distillation
reward_funcs: none  # validation still measures accuracy
teacher_kl: sampled  # or full

min_pixels: 200704
max_pixels: 1003520
max_prompt_length: 4096
max_completion_length: 2048
skip_bad_rows: true

# A rollout is one update: 8 × 32 × 4 ranks = 128 prompts × 8.
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 32
max_tokens_per_micro_batch: auto
num_train_epochs: 2

learning_rate: 1.0e-6
lr_scheduler_type: constant

bf16: true
use_vllm: true
vllm_mode: colocate
vllm_enable_sleep_mode: true
vllm_gpu_memory_utilization: 0.6

num_generations_eval: 8
eval_temperature: 1.0
per_device_eval_batch_size: 128
eval_steps: 15
save_steps: 15
save_total_limit: 1
