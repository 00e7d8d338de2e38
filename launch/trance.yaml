# Reason-RFT's TRANCE run: name the changes between two pictures. 7 ranks, and an eighth GPU for vLLM.
model_name_or_path: Qwen/Qwen2-VL-7B-Instruct
dataset_name: data/trance/train.parquet
eval_dataset_name: trance=data/trance/validation.parquet
output_dir: runs/trance
reward_funcs: [trance, format]

max_pixels: 480000
max_prompt_length: 4096
max_completion_length: 512

# A rollout is one update: 8 × 2 × 7 ranks = 14 prompts × 8.
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
max_tokens_per_micro_batch: auto
num_train_epochs: 1

loss_type: grpo
beta: 0.04
learning_rate: 1.0e-6
lr_scheduler_type: linear
max_grad_norm: 1.0

bf16: true
use_vllm: true
vllm_mode: dedicated
vllm_gpu_memory_utilization: 0.7

# The published run had no validation.
eval_on_start: true
load_best_model_at_end: false
eval_strategy: steps
eval_steps: 200
num_generations_eval: 1
eval_temperature: 0.0
save_steps: 200
save_total_limit: 3
