"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from tokenspool.worker.kernels.layers import Gate, Routing
from tokenspool.worker.kernels.quantised import Matrix, rearranged
from tokenspool.worker.models.blocks import Experts
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.files.checkpoint import window_of
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config, hidden, inner = reader.config, reader.hidden, reader.config.intermediate_size
    routing = Routing(count := config.num_local_experts, config.num_experts_per_tok)
    gate = Gate(slope=config.swiglu_alpha, limit=config.swiglu_limit, shift=1.0)
    gates_first = [*range(0, 2 * inner, 2), *range(1, 2 * inner, 2)]  # They are stored in turns.

    def stack(name: str, outputs: int, inputs: int) -> Matrix:
        """Unless they are quantised, the matrices are stored transposed."""
        quantised = reader.quantised(name, count, outputs, inputs)
        return quantised or reader.tensor(name, count, inputs, outputs).mT

    def experts(prefix: str) -> Experts:
        router = reader.linear(prefix, hidden, biased=True, router=count)
        first, second = f"{prefix}.experts.gate_up_proj", f"{prefix}.experts.down_proj"
        gate_up = rearranged(stack(first, 2 * inner, hidden), lambda each: each[:, gates_first])
        gate_up_bias = reader.tensor(f"{first}_bias", count, 2 * inner)[:, gates_first]
        down = stack(second, hidden, inner)
        down_bias = reader.tensor(f"{second}_bias", count, hidden)
        return reader.experts(router, routing, (gate_up, gate_up_bias), (down, down_bias), gate)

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
