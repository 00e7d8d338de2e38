# A verl run on math problems with the frontier curriculum. 4 ranks, each with vLLM on its GPU.
# The training rows need clusters and ranks, from data_tools/cluster.py.
model_name_or_path: Qwen/Qwen2.5-Math-1.5B
dataset_name: data/math/clustered.parquet
eval_dataset_name: [aime=data/math/aime24.parquet, math500=data/math/math500.parquet]
output_dir: runs/math_curriculum
reward_funcs: [boxed_math]
question_template: "{question}\nWork through it, then give the final answer in \\boxed{}."

max_prompt_length: 2048
max_completion_length: 8192
skip_bad_rows: true  # which drops prompts over the limit

# A rollout of 16 clusters × 8 prompts × 8 is 16 updates of 8 × 2 × 4 ranks = 8 prompts × 8. Steps count updates.
curriculum: true
num_generations: 8
generation_batch_size: 1024
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
max_tokens_per_micro_batch: auto
max_steps: 5920  # 370 rollouts

loss_type: bnpo  # the mean over an update's tokens
delta: 3.0  # the dual clip
beta: 0.0
kl_reward_coef: 0.001
learning_rate: 1.0e-6
lr_scheduler_type: constant

bf16: true
use_vllm: true
vllm_mode: colocate

eval_on_start: true
load_best_model_at_end: false
eval_strategy: steps
eval_steps: 80  # 5 rollouts
eval_temperature: 0.7
eval_top_p: 0.8
eval_sampling:
  aime: {n: 16}
  math500: {n: 4}
per_device_eval_batch_size: 128
save_steps: 80
save_total_limit: 3  # the best checkpoint is never one that is deleted
metric_for_best_model: eval_mean
