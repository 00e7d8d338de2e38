# PAPO's 7B run: GRPO with the perception term. 4 ranks, each with vLLM asleep between rollouts.
# It differs in asking for <answer> tags in place of \boxed{}, and in sampling with no top-p.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
dataset_name: PAPOGalaxy/PAPO_ViRL39K_train
eval_dataset_name: mmk12=PAPOGalaxy/PAPO_MMK12_test
output_dir: runs/perception
reward_funcs: [math, format]
reward_weights: [0.9, 0.1]

perception_coef: 0.02
perception_entropy_coef: 0.05

min_pixels: 200704
max_pixels: 1003520
max_prompt_length: 4096
max_completion_length: 2048
skip_bad_rows: true

# A rollout of 384 prompts × 5 is 3 updates of 5 × 32 × 4 ranks = 128 prompts × 5.
num_generations: 5
generation_batch_size: 1920
per_device_train_batch_size: 5
gradient_accumulation_steps: 32
max_tokens_per_micro_batch: auto
num_train_epochs: 2

loss_type: bnpo  # the mean over an update's tokens
epsilon_high: 0.3
delta: 3.0
beta: 0.01
learning_rate: 1.0e-6
lr_scheduler_type: constant
weight_decay: 0.01

bf16: true
use_vllm: true
vllm_mode: colocate
vllm_enable_sleep_mode: true
vllm_gpu_memory_utilization: 0.4

num_generations_eval: 8
eval_temperature: 1.0
per_device_eval_batch_size: 128
eval_steps: 60
save_steps: 60
save_total_limit: 2
