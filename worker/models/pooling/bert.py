"""BERT, RoBERTa and XLM-RoBERTa, which differ only in their names and their first position."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenspool.worker.kernels.check.encoding import EncodingCheck
from tokenspool.worker.kernels.check.trials import Trial
from tokenspool.worker.kernels.layers import Activation, Attention, LayerNorm, Matmul, Weight
from tokenspool.worker.models.pooling.embedder import Dense
from tokenspool.worker.models.pooling.interface import Encoder, Work
from tokenspool.worker.models.reader import Reader
from tokenspool.worker.models.trials import Kinds, of_matmuls
from tokenspool.worker.models.workspace import Workspace
from tokenspool.worker.tokens import Text

# Heads from pre-training, and tables that older versions of transformers saved.
_UNNEEDED = re.compile(r"^(cls|lm_head|pooler)\.|^embeddings\.(position|token_type)_ids$")


def is_bert(config: Any) -> bool:
    return (
        config.model_type in ("bert", "roberta", "xlm-roberta")
        and config.hidden_act == "gelu"
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
        and not (config.is_decoder or getattr(config, "auto_map", None))
    )


def is_unneeded(name: str) -> bool:
    return bool(_UNNEEDED.search(name))


class BareNames(Mapping[str, Tensor]):
    """A checkpoint's tensors, by the names that today's model without a head gives them."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        def bare(name: str) -> str:
            name = re.sub(r"^(bert|roberta)\.", "", name)
            return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

        self._tensors, self._stored_as = tensors, {bare(name): name for name in tensors}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[self._stored_as[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._stored_as

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_as)

    def __len__(self) -> int:
        return len(self._stored_as)


class Layer(NamedTuple):
    """Each block's output is added to its input, and the sum goes through a LayerNorm."""

    qkv: Weight
    output: Weight
    attention_norm: LayerNorm
    up: Weight
    down: Weight
    feed_forward_norm: LayerNorm


class Bert(Encoder):
    def __init__(self, reader: Reader) -> None:
        config, hidden, inner = reader.config, reader.hidden, reader.config.intermediate_size
        self.kernels, self.hidden, self._context = reader.kernels, hidden, reader.context
        self._ranks = reader.ranks
        self._attention = Attention(
            reader.heads, reader.heads, reader.head_size, reader.head_size**-0.5
        )
        # RoBERTa counts its positions from after that of its padding token.
        self._padding = None if config.model_type == "bert" else config.pad_token_id

        def norm(name: str) -> LayerNorm:
            both = (
                reader.floats(f"{name}.LayerNorm.{each}", hidden) for each in ("weight", "bias")
            )
            return LayerNorm(next(both), next(both), config.layer_norm_eps)

        def linear(prefix: str, inputs: int, **outputs: int) -> Weight:
            return reader.packed(reader.linear(prefix, inputs, True, **outputs))

        def table(name: str, rows: int) -> Tensor:
            return reader.floats(f"embeddings.{name}_embeddings.weight", rows, hidden)

        self._words = table("word", config.vocab_size).to(self.kernels.activations)
        self._positions: int = config.max_position_embeddings
        # A row for each position of the first type of token, and then for each of the second.
        places = table("token_type", config.type_vocab_size)[:, None] + table(
            "position", self._positions
        )
        self._places, self._norm = (
            places.flatten(0, 1).to(self.kernels.activations),
            norm("embeddings"),
        )
        self._layers = [
            Layer(
                linear(f"{name}.attention.self", hidden, query=hidden, key=hidden, value=hidden),
                linear(f"{name}.attention.output", hidden, dense=hidden),
                norm(f"{name}.attention.output"),
                linear(f"{name}.intermediate", hidden, dense=inner),
                linear(f"{name}.output", inner, dense=hidden),
                norm(f"{name}.output"),
            )
            for name in (f"encoder.layer.{index}" for index in range(config.num_hidden_layers))
        ]

    def reserve(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._space = Workspace(self.kernels, self._ranks, max(step_tokens, self._context))

    def run(self, texts: Sequence[Text], rows: Sequence[int] | None) -> Work:
        kernels, space, lengths = self.kernels, self._space, [len(text.ids) for text in texts]
        ids, places, starts, wanted = self._indices(texts, lengths, rows or ())
        x, delta = (space.matrix(name, len(ids), self.hidden) for name in ("x", "delta"))
        kernels.gather(self._words, ids, x)
        kernels.gather(self._places, places, delta)
        kernels.add_layer_norm(x, delta, self._norm)
        for layer in self._layers:
            qkv, mixed = (
                space.linear("qkv", x, layer.qkv),
                space.matrix("mixed", len(x), self.hidden),
            )
            kernels.attend_whole(qkv, self._attention, starts, max(lengths), mixed)
            if rows and layer is self._layers[-1]:  # Tokens meet no more, so the others can go.
                x, mixed = (
                    self._only(x, wanted, "wanted x"),
                    self._only(mixed, wanted, "wanted mixed"),
                )
            kernels.add_layer_norm(
                x, space.linear("delta", mixed, layer.output), layer.attention_norm
            )
            kernels.activate(inner := space.linear("inner", x, layer.up), Activation.GELU)
            kernels.add_layer_norm(
                x, space.linear("delta", inner, layer.down), layer.feed_forward_norm
            )
            if len(ids) > self._step_tokens:
                yield
        return x

    def trials(self, exact: bool) -> Kinds:
        check, [layer, *_] = EncodingCheck(self.kernels, exact), self._layers
        matmuls = [Matmul(self.hidden, each) for each in (layer.qkv, layer.output, layer.up)]
        yield from of_matmuls(self.kernels, [*matmuls, Matmul(layer.up.outputs, layer.down)], exact)
        yield (), Trial(("attention",), partial(check.attention, self._attention))
        yield (), Trial(("norm",), partial(check.layer_norm, self.hidden))
        gelu = Activation.GELU, layer.up.outputs, self.kernels.activations
        yield gelu, Trial(("gate",), partial(check.activation, *gelu))

    def _indices(
        self, texts: Sequence[Text], lengths: list[int], rows: Sequence[int]
    ) -> Sequence[Tensor]:
        """The step's token ids, their rows of `_places`, each text's first row, and `rows`."""
        starts = np.array([0, *accumulate(lengths)])
        ids = np.fromiter(chain.from_iterable(text.ids for text in texts), int, starts[-1])
        positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
        if self._padding is not None:  # A padding token that a text spells out takes no position.
            counts = np.cumsum(real := ids != self._padding)
            before = np.repeat((counts - real)[starts[:-1]], lengths)
            positions = (counts - before) * real + self._padding
        for start, text in zip(starts.tolist(), texts, strict=False):
            if text.types:
                positions[start : start + len(text.ids)] += self._positions * np.array(text.types)
        parts = ids, positions, starts, np.array(rows, int)
        joined = torch.from_numpy(np.concatenate(parts).astype(np.int32)).to(self.kernels.device)
        return joined.split_with_sizes([*map(len, parts)])

    def _only(self, x: Tensor, rows: Tensor, name: str) -> Tensor:
        self.kernels.gather(x, rows, out := self._space.matrix(name, len(rows), self.hidden))
        return out


def classifier(reader: Reader) -> list[Dense]:
    """A cross-encoder's head, which reads the first token."""
    hidden, is_roberta = reader.hidden, reader.config.model_type != "bert"
    first = reader.linear("classifier" if is_roberta else "pooler", hidden, True, dense=hidden)
    name = "classifier.out_proj" if is_roberta else "classifier"
    second = reader.tensor(f"{name}.weight", 1, hidden), reader.tensor(f"{name}.bias", 1)
    last = reader.kernels.pack(*second)
    return [Dense(hidden, reader.pack(first), Activation.TANH), Dense(hidden, last, None)]
