"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

import torch

from tokenspool.worker.kernels.layers import Gate, Routing
from tokenspool.worker.models.blocks import Experts
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.files.checkpoint import window_of
from tokenspool.worker.models.linear import Linear
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config, hidden, inner = reader.config, reader.hidden, reader.config.intermediate_size
    routing = Routing(count := config.num_local_experts, config.num_experts_per_tok)
    gate = Gate(slope=config.swiglu_alpha, limit=config.swiglu_limit, shift=1.0)
    gates_first = torch.arange(2 * inner).view(-1, 2).T.flatten()  # They are stored in turns.

    def stack(name: str, outputs: int, inputs: int) -> Linear:
        """Unless they are quantised, the matrices are stored transposed."""
        quantised = reader.quantised(name, count, outputs, inputs)
        matrix = quantised or reader.tensor(name, count, inputs, outputs).mT
        return Linear.of(name, matrix, reader.tensor(f"{name}_bias", count, outputs))

    def experts(prefix: str) -> Experts:
        router = reader.linear(prefix, hidden, biased=True, router=count)
        gate_up = stack(f"{prefix}.experts.gate_up_proj", 2 * inner, hidden).select(gates_first)
        down = stack(f"{prefix}.experts.down_proj", hidden, inner)
        return reader.experts(router, routing, gate_up, down, gate)

    def layer(index: int, name: str) -> Layer:
        prefix = f"{name}.self_attn"
        sinks = reader.floats(f"{prefix}.sinks", reader.heads)
        attention = reader.attention(window_of(config, index), sinks=sinks)
        rotation = reader.rotation(prefix)
        mixer = reader.self_attention(prefix, attention, rotation, config.attention_bias)
        return reader.layer(name, mixer, experts(f"{name}.mlp"))

    return reader.decoder(layer)


FAMILY = Family(
    build,
    model_types={"gpt_oss"},
    settings={
        *("attention_bias", "sliding_window"),
        *("num_local_experts", "num_experts_per_tok", "swiglu_alpha", "swiglu_limit"),
    },
)
