# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  worker:
    image: tokenspool-worker-gpu  # Its own name, or Compose would reuse an image built for the CPU.
    pull_policy: build
    build:
      args:
        TORCH_INDEX: ""
    environment:
      TOKENSPOOL_DEVICE: cuda
      TOKENSPOOL_MEMORY_FRACTION:
      TRITON_CACHE_DIR: /home/tokenspool/.cache/triton
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
