# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up [--scale worker=N]
services:
  worker:
    image: tokenspool-worker-gpu  # Its own name, or Compose would reuse an image built for the CPU.
    pull_policy: build
    build:
      args:
        TORCH_INDEX: ""
    # Each worker takes the first GPUs that no other has. Its lock on them ends when it does.
    entrypoint:
      - sh
      - -ec
      - |
        each=$${TOKENSPOOL_TENSOR_PARALLEL:-1} first=0
        until exec 9> ~/.cache/gpu-$$first.lock && flock -n 9; do first=$$((first + each)); done
        export CUDA_VISIBLE_DEVICES=$$(seq -s , $$first $$((first + each - 1)))
        exec "$$@"
      - sh
    shm_size: 1gb  # For NCCL, with TOKENSPOOL_TENSOR_PARALLEL.
    environment:
      TOKENSPOOL_DEVICE: cuda
      TRITON_CACHE_DIR: /home/tokenspool/.cache/triton
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
