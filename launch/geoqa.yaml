# EasyR1's GeoQA run: geometry problems with a diagram. 2 ranks, each with vLLM asleep between rollouts.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
dataset_name: data/geoqa/train.parquet
eval_dataset_name: geoqa=data/geoqa/validation.parquet
output_dir: runs/geoqa
reward_funcs: [math, format, tags]
reward_weights: [0.5, 1.0, 1.0]

min_pixels: 262144
max_pixels: 4194304
max_prompt_length: 2048
max_completion_length: 5500
skip_bad_rows: true  # an image within max_pixels can still be over max_prompt_length

# A rollout of 512 prompts × 5 is 4 updates of 5 × 64 × 2 ranks = 128 prompts × 5. Steps count updates.
num_generations: 5
generation_batch_size: 2560
per_device_train_batch_size: 5
gradient_accumulation_steps: 64
share_prompt: true  # packed rows, with no padding
max_tokens_per_micro_batch: auto
max_steps: 280  # 70 rollouts

loss_type: dapo
epsilon: 0.2
beta: 0.01
learning_rate: 1.0e-6
lr_scheduler_type: constant
weight_decay: 0.01
freeze_vision_tower: false

bf16: true
use_vllm: true
vllm_mode: colocate
vllm_enable_sleep_mode: true
vllm_gpu_memory_utilization: 0.45  # EasyR1's 0.6 needs the trainer's state moved off the GPU

eval_on_start: true
load_best_model_at_end: false
eval_strategy: steps
eval_steps: 20  # 5 rollouts
num_generations_eval: 1
eval_temperature: 0.5
eval_samples_to_log: 5
per_device_eval_batch_size: 128
save_steps: 20
save_total_limit: 3
