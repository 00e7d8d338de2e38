# verl's char_count run: count a letter in a spelt-out word. Text only, on one GPU.
# The run's other model, HuggingFaceTB/SmolLM2-135M-Instruct, stayed at chance without a warm start.
model_name_or_path: Qwen/Qwen3-1.7B
dataset_name: data/char_count/train.parquet
eval_dataset_name: char_count=data/char_count/validation.parquet
output_dir: runs/char_count
reward_funcs: [launch/char_count_reward.py:last_boxed]

max_prompt_length: 128
max_completion_length: 128

# A rollout of 128 prompts × 8 is 8 updates of 8 × 16 = 16 prompts × 8. Steps count updates.
num_generations: 8
generation_batch_size: 1024
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
max_tokens_per_micro_batch: auto
max_steps: 1120  # 140 rollouts

loss_type: bnpo  # the mean over an update's tokens
beta: 0.0
learning_rate: 1.0e-6
lr_scheduler_type: constant

bf16: true
use_vllm: true
vllm_mode: colocate

eval_on_start: true
load_best_model_at_end: false
eval_strategy: steps
eval_steps: 40  # 5 rollouts
num_generations_eval: 1
eval_temperature: 0.0
per_device_eval_batch_size: 256
save_steps: 40
save_total_limit: 3
