# docker compose -f docker-compose.vllm.yml up
# Redis, the gateway, and a worker whose tokens are computed by vLLM, on this host's NVIDIA GPUs.
name: tokenspool

services:
  redis:
    extends: {file: docker-compose.yml, service: redis}

  vllm:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    entrypoint: [vllm, serve]
    command:
      - ${TOKENSPOOL_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8001
      - --revision=${TOKENSPOOL_REVISION:-main}
      - --dtype=${TOKENSPOOL_DTYPE:-auto}
      - --tensor-parallel-size=${TOKENSPOOL_TENSOR_PARALLEL:-1}
      - --gpu-memory-utilization=${TOKENSPOOL_MEMORY_FRACTION:-0.9}
      - --max-model-len=${TOKENSPOOL_CONTEXT:-auto}
      - --max-logprobs=100
      - --enable-prompt-tokens-details
      - --disable-uvicorn-access-log
    environment:
      HF_TOKEN:
      VLLM_API_KEY: ${TOKENSPOOL_ENGINE_API_KEY:-}
      VLLM_NO_USAGE_STATS: "1"
    volumes: ["vllm:/root/.cache"]
    shm_size: 16gb  # Its processes pass tensors through shared memory.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    restart: unless-stopped
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8001/health')"]
      interval: 10s
      start_period: 2h  # The first start downloads the model.

  worker:
    extends: {file: docker-compose.yml, service: worker}
    image: tokenspool-worker-remote  # Its own name, or Compose would reuse the image with torch.
    pull_policy: build
    build: {context: ., target: remote}
    environment:
      TOKENSPOOL_ENGINE: vllm
      TOKENSPOOL_ENGINE_URL: http://vllm:8001
      # These three have gone to vLLM, so the worker gets their defaults.
      TOKENSPOOL_DTYPE: auto
      TOKENSPOOL_TENSOR_PARALLEL: "1"
      TOKENSPOOL_MEMORY_FRACTION: "0.9"
    depends_on:
      redis: {condition: service_healthy}
      vllm: {condition: service_healthy}

  gateway:
    extends: {file: docker-compose.yml, service: gateway}

volumes:
  redis:
  models:
  vllm:
