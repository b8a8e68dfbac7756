FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 tokenspool \
    && install -d -o tokenspool -g tokenspool /home/tokenspool/.cache
WORKDIR /home/tokenspool


FROM base AS gateway
COPY . /usr/src/tokenspool
RUN pip install "/usr/src/tokenspool[gateway,tracing]"
USER tokenspool
CMD ["tokenspool", "serve", "--host", "0.0.0.0"]


# A worker for a vLLM or llama.cpp server. It has no torch.
FROM base AS remote
COPY . /usr/src/tokenspool
RUN pip install "/usr/src/tokenspool[remote,tracing]"
USER tokenspool
CMD ["tokenspool", "worker"]


FROM base AS worker
# The C kernels and Triton's launchers are compiled on the machine that runs them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# On Linux, PyPI's torch is the CUDA build, of several GB. An empty TORCH_INDEX asks for that one.
# The version is the one that the tests run on, and it fixes Triton's too.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch==2.13.0"
COPY . /usr/src/tokenspool
RUN pip install "/usr/src/tokenspool[worker,tracing]"
USER tokenspool
CMD ["tokenspool", "worker"]
