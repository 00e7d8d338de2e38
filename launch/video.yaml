# After Video-R1's GRPO run: questions on videos and images, mixed. 4 ranks, and a fifth GPU for vLLM.
# That run began from a model that was first trained on Video-R1-COT-165k.json, which `vlm-grpo sft` reads too.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
dataset_name: data/Video-R1-data/Video-R1-260k.json
output_dir: runs/video
reward_funcs: [accuracy, format]

video_fps: 2.0
max_frames: 16
video_total_pixels: 1605632  # 16 frames of 128 × 28 × 28 pixels: 1,024 tokens
max_pixels: 200704  # 256 tokens per image
max_prompt_length: 4096
max_completion_length: 768

# A rollout is one update: 8 × 4 ranks = 4 prompts × 8.
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
max_tokens_per_micro_batch: auto
num_train_epochs: 1
top_p: 0.95
top_k: 50  # as Transformers sampled in that run, by default

loss_type: grpo
beta: 0.04
learning_rate: 1.0e-6
lr_scheduler_type: cosine
weight_decay: 0.01
max_grad_norm: 5.0

bf16: true
use_vllm: true
vllm_mode: dedicated
vllm_gpu_memory_utilization: 0.7

# With --eval_dataset_name, validation runs at the start and with every save.
num_generations_eval: 1
eval_temperature: 0.0
save_steps: 100
save_total_limit: 3
validation_size: 0  # the published run trains on every row
