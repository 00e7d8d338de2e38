# Thinking with images: the model enlarges parts of the picture before it answers. 7 ranks, and a GPU for vLLM.
# The tool, the rewards, the turn limit and the group size are DeepEyes's. The other settings have not been tuned.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
dataset_name: data/zoom/train.jsonl  # python data_tools/zoom_task.py --output_dir data/zoom
eval_dataset_name: zoom=data/zoom/validation.jsonl
output_dir: runs/zoom
reward_funcs: [accuracy, format, zoom]  # zoom is 1 for a right answer after a crop
reward_weights: [0.8, 0.2, 1.2]
question_template: >-
  {question}

  Zoom in if a detail is too small to read. Reason inside <think> </think> tags before each call and before you answer.
  Give the final answer inside <answer> </answer> tags.

environment: zoom
max_tool_calling_iterations: 5
max_tool_images: 5
mask_unfinished_episodes: true  # as in Mini-o3, an episode is not punished for looking until a limit ends it
zoom_pixels: 200704  # 256 image tokens per crop

max_pixels: 200704  # the drawn task's digits are then unreadable; for photographs, raise this and max_prompt_length
max_prompt_length: 1024
max_completion_length: 2560  # the crops count

# A rollout is one update: 4 × 16 × 7 ranks = 28 prompts × 16.
num_generations: 16
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
max_tokens_per_micro_batch: auto
max_steps: 200

beta: 0.0
learning_rate: 1.0e-6
lr_scheduler_type: constant

bf16: true
use_vllm: true

eval_on_start: true
load_best_model_at_end: false
eval_strategy: steps
eval_steps: 20
num_generations_eval: 1
eval_temperature: 0.0
save_steps: 20
save_total_limit: 2
