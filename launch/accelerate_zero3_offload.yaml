# 7 ranks, which leaves the eighth GPU to vLLM. For another count, pass --num_processes.
# Run from the repository's root, where the path below starts.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: ds_configs/zero3_offload.json
  deepspeed_multinode_launcher: standard
  zero3_init_flag: true
num_machines: 1
num_processes: 7
machine_rank: 0
main_process_ip: 127.0.0.1
rdzv_backend: static
same_network: true
use_cpu: false
