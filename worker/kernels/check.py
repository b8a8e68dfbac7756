"""Compare a back end with the reference, on its own device and with a model's shapes.

A worker does this before it serves: the kernels were compiled here, for this device, by a compiler
that no test may have met. Inputs are seeded, so the verdict is the same at every start.
"""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import cycle

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.interface import (
    Kernels,
    SampleRows,
    Samples,
    Scores,
    SlotTables,
    StateRows,
)
from tokenspool.worker.kernels.layers import (
    Attention,
    Matmul,
    Recurrence,
    Rotation,
    Routes,
    Routing,
    States,
    Weight,
)
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.kernels.quantised import Matrix
from tokenspool.worker.kernels.reference.backend import ReferenceKernels
from tokenspool.worker.kernels.slots import (
    LAST_SAMPLED,
    NO_DRAFT,
    PADDING_SLOT,
    SCORED_AS_SAMPLED,
    SCORED_RAW,
    SETTINGS,
    SKIP,
    UNSCORED,
)
from tokenspool.worker.kernels.synthetic import batch_of, quantised_like

# Of a row's error over its norm: several roundings to the type, and far under any real fault.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# Temperature, top-k, top-p, min-p and the uniform number.
PARAMETERS = (
    (0, 0, 1, 0, 0),
    (1, 0, 1, 0, 0.37),
    (1.3, 7, 0.8, 0, 0.81),
    (0.8, 0, 1, 0.2, 0.55),
)
# Slot, position, draft token, row of masks, and sampled token. Slot 1's third draft token is wrong.
SAMPLE_ROWS = (
    (3, 33, NO_DRAFT, 3, 3),
    (PADDING_SLOT, 0, NO_DRAFT, 0, 0),
    (1, 13, 1, 1, 1),
    (1, 14, 1, 4, 1),
    (1, 15, 0, 5, 2),
    (1, 16, NO_DRAFT, 6, 0),
    (2, 16, NO_DRAFT, 2, 1),
)


class SelfCheck:
    """Each method raises SetupError on a mismatch. With `exact`, rows must keep their bits too."""

    def __init__(self, kernels: Kernels, exact: bool = False) -> None:
        self._kernels, self._exact, self._device = kernels, exact, kernels.device
        self._reference = ReferenceKernels(kernels.device, torch.float32)
        self._generator = torch.Generator(kernels.device).manual_seed(0)
        # A GPU's tiles and splits come into play only at sizes that would keep a CPU waiting.
        gpu = kernels.device.type == "cuda"
        self._rows, self._outputs, self._context = (1100, 2**15, 4500) if gpu else (9, 80, 70)
        self._batch_sizes = (4, 16, 64, 256) if gpu else ()
        self._expert = 512 if gpu else 40
        self._slot_columns = 2**31 if gpu else 2**13

    def linear(self, matmul: Matmul) -> None:
        inputs, like, logits = matmul
        kernels, outputs = self._kernels, min(like.outputs, self._outputs)
        matrix = self._matrix_like(like, (2 if like.gate else 1) * outputs, inputs)
        bias = None if like.bias is None else self._random(matrix.shape[0], scale=0.5)
        x, results = self._random(self._rows, inputs), []
        for each in kernels, self._reference:
            weight = _packed_like(like, each, matrix, bias)
            for rows in x, x[-1:].clone():
                out = self._blank(len(rows), outputs, torch.float32 if logits else each.activations)
                each.linear(rows.to(each.activations), weight, out)
                results.append(out)
        together, alone, expected, _ = results
        what = f"a matmul of {inputs} inputs by {outputs} outputs"
        self._close(what, torch.cat([together, alone]), torch.cat([expected, expected[-1:]]))
        self._same_bits(what, alone, together[-1:])

    def norm(self, size: int) -> None:
        inputs, results = (
            (self._random(3, size), self._random(3, size), self._norm_weight(size)),
            [],
        )
        for each in self._kernels, self._reference:
            residual, delta, norm_weight = (x.to(each.activations, copy=True) for x in inputs)
            out = self._blank(3, size, each.activations)
            each.add_rms_norm(residual, delta, norm_weight, 1e-5, out)
            results.append(torch.cat([residual, out]))
        self._close(f"RMSNorm of size {size}", *results)

    def attention(
        self, attention: Attention, rotation: Rotation | None = None, context: int | None = None
    ) -> None:
        """A mixed step and a decode step, ending before, on and after the edges of pages."""
        long = context or self._context
        stored = [range(long - 21), range(15)]
        mixed = [range(long - 21, long - 1), range(15, 16), range(32), range(1)]
        decode = [range(span.stop, span.stop + 1) for span in mixed]
        steps = [stored, mixed, decode, *(decode * copies for copies in self._batch_sizes)]
        steps += [decode[:1], [range(long - 3, long)]] if self._exact else []

        per_sequence = pages_for(max(long, 33))
        order = torch.randperm(4 * per_sequence, generator=self._generator, device=self._device)
        pages = order.view(4, -1).tolist()
        qkvs = [self._random(span.stop, attention.qkv_size) for span in decode]
        if rotation is not None:
            size, normed = attention.head_size, rotation.q_norm is not None
            angles = self._random(max(long, 33), rotation.table.shape[1] // 2, scale=3)
            rotation = replace(rotation, table=torch.cat([angles.cos(), angles.sin()], dim=1))
            if rotation.q_scales is not None:
                rotation = replace(rotation, q_scales=self._norm_weight(len(angles)).float())
            if normed:  # Some models' own norm weights would magnify rounding into a mismatch.
                rotation = replace(
                    rotation, q_norm=self._norm_weight(size), k_norm=self._norm_weight(size)
                )
        attention = replace(attention, scale=min(attention.scale, attention.head_size**-0.5))

        def run(each: Kernels) -> list[Tensor]:
            cache, outs = each.new_cache(attention, len(order)), []
            for half in cache:
                half.fill_(math.nan)
            for spans in steps:
                batch = batch_of(each, [attention], spans, cycle(pages))
                rows = [own[span.start : span.stop] for span, own in zip(spans, cycle(qkvs))]
                qkv = torch.cat(rows).to(each.activations)
                each.rotate_and_store(qkv, attention, rotation, cache, batch)
                if spans is not stored:
                    width = attention.heads * attention.head_size
                    outs.append(self._blank(len(qkv), width, each.activations))
                    each.attend(qkv, attention, cache, batch, outs[-1])
            return outs

        outs, what = run(self._kernels), f"attention with heads of size {attention.head_size}"
        self._close(what, torch.cat(outs), torch.cat(run(self._reference)))
        # From the decode step on, every step has the long sequence's last token.
        for out in outs[1:-1]:
            self._same_bits(what, out[:1], outs[-1][-1:])

    def experts(self, routing: Routing, gate_up: Weight, down: Weight) -> None:
        """The choice, both grouped matmuls and the sum, with experts of few inputs and outputs."""
        count, chosen, _ = routing
        hidden, inner = (min(each.all_outputs, self._expert) for each in (down, gate_up))
        shapes = (count, 2 * inner, hidden), (count, hidden, inner)
        matrices = [self._matrix_like(gate_up, *shapes[0]), self._matrix_like(down, *shapes[1])]
        biases = [None if down.bias is None else self._random(*shape[:2]) for shape in shapes]
        x, scores = self._random(self._rows, hidden), self._random(self._rows, count)

        def run(each: Kernels, rows: slice) -> Tensor:
            own, kind = x[rows].to(each.activations, copy=True), each.activations
            routes = Routes.empty(len(own), routing, self._device)
            each.route(scores[rows].clone(), routing, routes)
            last = own
            for like, matrix, bias in zip((gate_up, down), matrices, biases, strict=True):
                weight = _packed_like(like, each, matrix, bias)
                out = self._blank(len(own) * chosen, weight.outputs, kind)
                each.grouped_linear(last, weight, routes, out)
                last = out
            each.mix_experts(last, routes, own, out := self._blank(len(own), hidden, kind))
            return out

        together, what = run(self._kernels, slice(None)), f"a mixture of {count} experts"
        self._close(what, together, run(self._reference, slice(None)))
        self._same_bits(what, run(self._kernels, slice(-1, None)), together[-1:])

    def recurrence(self, layer: Recurrence) -> None:
        """One sequence's rows are run whole, and again from the state that its third row saved."""
        x, results = self._random(7, layer.inputs), []
        for each in self._kernels, self._reference:
            states, outs = States.empty(4, layer, self._device), []
            steps = [
                ([range(5), range(2)], x, [0, 0], [0, 0, 1, 0, 2, 0, 3]),
                ([range(3, 5), range(2, 3)], x[3:6], [1, 3], [0, 1, 3]),
            ]
            for spans, rows, *moves in steps:
                batch = batch_of(each, [], spans, cycle([[0]]))
                batch = replace(batch, states=StateRows(*map(batch.starts.new_tensor, moves)))
                outs.append(self._blank(len(rows), layer.outputs, each.activations))
                each.recur(rows.to(each.activations, copy=True), layer, states, batch, outs[-1])
            results.append(torch.cat(outs))
        what = f"a recurrence with heads of size {layer.value_size}"
        self._close(what, *results)
        self._same_bits(what, results[0][7:9], results[0][3:5])

    def sigmoid_gate(self, width: int) -> None:
        for columns in width, 1:
            inputs, results = (self._random(3, width), self._random(3, columns, scale=2)), []
            for each in self._kernels, self._reference:
                x, gates = (own.to(each.activations, copy=True) for own in inputs)
                each.sigmoid_gate(x, gates)
                results.append(x)
            self._close(f"a sigmoid gate of size {width}", *results)

    def logits(self, vocabulary: int) -> None:
        # A few peaks hold all the weight, so that no rounding can decide a sample.
        logits = torch.randn(
            len(PARAMETERS), vocabulary, generator=self._generator, device=self._device
        )
        peaks = logits[:, :: -(-vocabulary // 16)]
        peaks.copy_(40 + 2 * torch.arange(peaks.shape[1], device=self._device).mul(2.4).sin())
        parameters = logits.new_tensor(PARAMETERS)
        parameters[:, 1].clamp_(max=vocabulary - 1)
        rows = torch.arange(len(PARAMETERS), dtype=torch.int32, device=self._device)
        targets = (rows * 7 + 1) % vocabulary

        whole, fractional, top = [], [], min(5, vocabulary)
        for each in self._kernels, self._reference:
            samples = Samples.empty(len(rows), self._device)
            scores = Scores.empty(len(rows), top, self._device)
            each.sample(logits, parameters, samples)
            each.score(logits, rows, targets, torch.full_like(rows, top), scores)
            whole.append(torch.column_stack([samples.tokens, scores.ranks, scores.top_ids]))
            fractional.append(torch.column_stack([scores.logprobs, scores.top_logprobs]))
        if not torch.equal(*whole):
            raise self._mismatch("sampling or ranking picks other tokens than the reference")
        self._close("log-softmax", *fractional, dtype=torch.float32)

    def slots(self, vocabulary: int) -> None:
        """All that reads or writes a slot's tables: look-ups, logits processing and records."""
        # The tables take some 500 bytes a column. On a CPU a row is one loop, so a short row that
        # ends as the real one does runs the same code.
        vocabulary = min(vocabulary, self._slot_columns + vocabulary % self._slot_columns)
        settings, count = _slot_settings(), len(SAMPLE_ROWS)
        slots, logits = len(settings), self._random(count, vocabulary, scale=3)
        tables = SlotTables.empty(slots, slots, count, 3, vocabulary, self._device)
        tables.settings.copy_(torch.from_numpy(settings.view(np.int32)).view_as(tables.settings))
        tables.pages.random_(1000, generator=self._generator)
        tables.masks.random_(-(2**31), 2**31, generator=self._generator)
        tables.counts.random_(6, generator=self._generator).div_(2)
        tables.biases.normal_(generator=self._generator)
        *columns, tokens = tables.pages.new_tensor(SAMPLE_ROWS).T.contiguous()
        rows = SampleRows(*columns)

        whole, fractional = [], []
        for each in self._kernels, self._reference:
            own, scored, parameters = deepcopy(tables), logits.clone(), logits.new_zeros(count, 5)
            each.process_logits(scored, rows, own, parameters)
            processed = scored.clone()
            # Floors that no logit is near, so that rounding cannot move one across.
            each.record_samples(scored, rows, own, Samples(tokens, logits.new_full((count,), -1e9)))
            batch = replace(batch_of(each, [], [range(count)], [[0]]), positions=rows.positions)
            batch.tokens[::2] = LAST_SAMPLED
            each.look_up(rows.slots, own, batch)
            whole.append([parameters, own.counts, batch.tokens, batch.locations, scored.isinf()])
            fractional.append(torch.cat([processed, scored]).nan_to_num(math.nan, neginf=-50))
        if not all(map(torch.equal, *whole)):
            raise self._mismatch(
                "a slot's settings, tokens or pages are not those of the reference"
            )
        self._close("the processing of logits", *fractional, dtype=torch.float32)

    def _random(self, *shape: int, scale: float = 1) -> Tensor:
        """Float32 numbers that the back end's type holds exactly."""
        numbers = torch.randn(shape, generator=self._generator, device=self._device) * scale
        return numbers.to(self._kernels.dtype).float()

    def _matrix_like(self, like: Weight, *shape: int) -> Matrix:
        if isinstance(like.matrix, Tensor):
            return self._random(*shape, scale=shape[-1] ** -0.5)
        return quantised_like(like.matrix, shape, self._generator)

    def _norm_weight(self, size: int) -> Tensor:
        return (1 + self._random(size, scale=0.2)).to(self._kernels.activations)

    def _blank(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.full((rows, columns), math.nan, dtype=dtype, device=self._device)

    def _close(self, what: str, *pair: Tensor, dtype: torch.dtype | None = None) -> None:
        actual, expected = pair
        error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        if not error < TOLERANCE[dtype or self._kernels.dtype]:
            raise self._mismatch(f"{what} is off by {error:.2%}")

    def _same_bits(self, what: str, alone: Tensor, together: Tensor) -> None:
        if self._exact and not torch.equal(alone, together):
            raise self._mismatch(f"{what} gives a row other bits in another batch, despite --exact")

    def _mismatch(self, finding: str) -> SetupError:
        where = f"the {self._kernels.name} kernels failed their check on {self._device}"
        return SetupError(f"{where}: {finding}; --backend reference does without them")


def _packed_like(like: Weight, kernels: Kernels, matrix: Matrix, bias: Tensor | None) -> Weight:
    return replace(kernels.pack(matrix, bias, like.gate), scale=like.scale)


def _slot_settings() -> npt.NDArray[np.void]:
    """The padding slot, and three that between them use every setting."""
    return np.array(
        [
            (SKIP, 0, 1, 0, 0, 0, 1, 0, 0, False, False, 0, UNSCORED),
            (0.7, 9, 0.9, 0.1, 2**32 - 5, 2**31, 1.3, 0.5, -0.25, True, True, 16, SCORED_RAW),
            (1.5, 0, 1, 0, 7, 0, 1, 0, 0, False, True, 16, UNSCORED),
            (2, 0, 0.5, 0, 0, 1, 0.8, 0, 1, True, False, 99, SCORED_AS_SAMPLED),
        ],
        SETTINGS,
    )
