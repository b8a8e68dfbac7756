# docker compose up [--scale worker=N]
# A variable with no value here is passed on from your shell or from .env, if it is set there.
name: tokenspool

x-tracing: &tracing
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

services:
  redis:
    image: redis:7.4-alpine
    # With anything less than `always`, a power cut can take back a chunk that a reader has seen.
    command: [redis-server, --port, "6379", --appendonly, "yes", --appendfsync, always,
              --save, "", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 2s
      start_period: 5m

  worker:
    build: {context: ., target: worker}
    command: [tokenspool, worker, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
    environment:
      TOKENSPOOL_REDIS: redis://redis:6379
      TOKENSPOOL_MODEL: ${TOKENSPOOL_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      TOKENSPOOL_NAME:
      TOKENSPOOL_MAX_QUEUED:
      TOKENSPOOL_RETENTION:
      TOKENSPOOL_MAX_ATTEMPTS:
      TOKENSPOOL_LEASE:
      TOKENSPOOL_STEP_TIMEOUT:
      TOKENSPOOL_DRAIN_SECONDS:
      TOKENSPOOL_EVENTS:
      TOKENSPOOL_LOG_LEVEL:
      TOKENSPOOL_ENGINE:
      TOKENSPOOL_ENGINE_URL:
      TOKENSPOOL_ENGINE_COMMAND:
      TOKENSPOOL_ENGINE_API_KEY:
      TOKENSPOOL_REVISION:
      TOKENSPOOL_TRUST_REMOTE_CODE:
      TOKENSPOOL_RESPONSE_TEMPLATE:
      TOKENSPOOL_LORA:
      TOKENSPOOL_LORA_DIR:
      TOKENSPOOL_LORA_MEMORY:
      TOKENSPOOL_BASE_MODEL:
      TOKENSPOOL_NO_IMAGES:
      TOKENSPOOL_DEVICE:
      TOKENSPOOL_DTYPE:
      TOKENSPOOL_QUANTIZE:
      TOKENSPOOL_BACKEND:
      TOKENSPOOL_KERNELS:
      TOKENSPOOL_EAGER:
      TOKENSPOOL_EXACT:
      TOKENSPOOL_TENSOR_PARALLEL:
      TOKENSPOOL_THREADS:
      TOKENSPOOL_CONTEXT:
      TOKENSPOOL_MAX_JOBS:
      TOKENSPOOL_STEP_TOKENS:
      TOKENSPOOL_KV_TOKENS:
      TOKENSPOOL_SPECULATE:
      TOKENSPOOL_MEMORY_FRACTION:
      HF_TOKEN:
      <<: *tracing
    volumes: ["models:/home/tokenspool/.cache"]
    stop_grace_period: 1h  # It exits by itself: at once, or within TOKENSPOOL_DRAIN_SECONDS.
    depends_on:
      redis: {condition: service_healthy}
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/health')"]
      interval: 10s
      start_period: 30m  # The first start downloads the model.

  gateway:
    build: {context: ., target: gateway}
    # Its port is published on loopback only. A key applies all the same, if you set one.
    command: [tokenspool, serve, --host, 0.0.0.0, --port, "8000", --no-auth]
    environment:
      TOKENSPOOL_REDIS: redis://redis:6379
      TOKENSPOOL_API_KEY:
      TOKENSPOOL_GATEWAY_METRICS_PORT:
      TOKENSPOOL_ALLOW_HOST: ${TOKENSPOOL_ALLOW_HOST:-gateway}
      TOKENSPOOL_ALLOW_ORIGIN:
      TOKENSPOOL_REASONING:
      TOKENSPOOL_EXPECT_MODEL:
      TOKENSPOOL_MAX_FILE_BYTES:
      TOKENSPOOL_MAX_STORED_BYTES:
      TOKENSPOOL_FILE_RETENTION:
      TOKENSPOOL_MAX_BATCH_LINES:
      TOKENSPOOL_BATCH_WINDOW:
      TOKENSPOOL_RESPONSE_RETENTION:
      TOKENSPOOL_MAX_RESPONSE_BYTES:
      <<: *tracing
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      redis: {condition: service_healthy}
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30s

volumes:
  redis:
  models:
