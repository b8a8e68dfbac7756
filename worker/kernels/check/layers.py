"""The checks of norms, attention, recurrences and sigmoid gates."""

import math
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from tokenspool.worker.kernels.check.comparison import Comparison
from tokenspool.worker.kernels.interface import Kernels, StateRows
from tokenspool.worker.kernels.layers import Attention, Recurrence, Rotation, States
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.kernels.synthetic import batch_of


class LayerCheck(Comparison):
    def norm(self, like: Tensor) -> None:
        """With something to add, and without."""
        size, results = len(like), []
        inputs, norm_weight = (
            (self._random(3, size), self._random(3, size)),
            self._norm_weight(like),
        )
        for each in self._kernels, self._reference:
            residual, delta = (x.to(each.activations, copy=True) for x in inputs)
            outs = [self._blank(3, size, each.activations) for _ in range(2)]
            each.add_rms_norm(residual, delta, norm_weight, 1e-5, outs[0])
            each.add_rms_norm(delta, None, norm_weight, 1e-5, outs[1])
            results.append(torch.cat([residual, *outs]))
        self._close(f"RMSNorm of size {size}", *results)

    def attention(
        self,
        attention: Attention,
        rotation: Rotation | None = None,
        context: int | None = None,
        host: Attention | None = None,
    ) -> None:
        """A mixed step and a decode step, ending before, on and after the edges of pages.

        `host` is the layer with larger pages in whose cache this one has a part, if there is one.
        """
        self._kernels.tune(attention)
        # A GPU splits contexts only at sizes that would keep a CPU waiting.
        gpu = self._device.type == "cuda"
        long, crowds = context or (4500 if gpu else 150), (4, 16, 64, 256) if gpu else ()
        stored = [range(long - 21), range(15)]
        mixed = [range(long - 21, long - 1), range(15, 16), range(32), range(1)]
        decode = [range(span.stop, span.stop + 1) for span in mixed]
        steps = [stored, mixed, decode, *(decode * copies for copies in crowds)]
        steps += [decode[:1], [range(long - 3, long)]] if self._exact else []

        per_sequence = pages_for(max(long, 33))
        order = torch.randperm(4 * per_sequence, device=self._device)
        pages = order.view(4, -1).tolist()
        storing = replace(attention, stores=True)
        qkvs = [self._random(span.stop, storing.qkv_size) for span in decode]
        if rotation is not None:
            angles = self._random(max(long, 33), rotation.table.shape[1] // 2, scale=3)
            rotation = replace(rotation, table=torch.cat([angles.cos(), angles.sin()], dim=1))
            if rotation.q_scales is not None:
                rotation = replace(rotation, q_scales=self._norm_weight(angles[:, 0]))
            if (like := rotation.q_norm) is not None:
                q_norm, k_norm = self._norm_weight(like), self._norm_weight(like)
                rotation = replace(rotation, q_norm=q_norm, k_norm=k_norm)
        attention = replace(attention, scale=min(attention.scale, attention.head_size**-0.5))

        def run(each: Kernels) -> list[Tensor]:
            cache, outs = each.new_cache(host or attention, len(order)), []
            for half in cache:
                half.fill_(math.nan)
            cache = cache.part(0, each.new_cache(attention, 1))
            for spans in steps:
                batch = batch_of(each, [attention], spans, cycle(pages))
                rows = [own[span.start : span.stop] for span, own in zip(spans, cycle(qkvs))]
                qkv = torch.cat(rows).to(each.activations)
                if not attention.stores:
                    each.rotate_and_store(qkv.clone(), storing, rotation, cache, batch)
                    qkv = qkv[:, : attention.qkv_size].contiguous()
                each.rotate_and_store(qkv, attention, rotation, cache, batch)
                if spans is not stored:
                    width = attention.heads * attention.head_size
                    outs.append(self._blank(len(qkv), width, each.activations))
                    each.attend(qkv, attention, cache, batch, outs[-1])
            return outs

        outs, what = run(self._kernels), f"attention with heads of size {attention.head_size}"
        for out, expected in zip(outs, run(self._reference), strict=True):
            self._close(what, out, expected)
        # From the decode step on, every step has the long sequence's last token.
        for out in outs[1:-1]:
            self._same_bits(what, out[:1], outs[-1][-1:])

    def recurrence(self, layer: Recurrence) -> None:
        """One sequence's rows are run whole, and again from the state that its third row saved."""
        # Both round the convolution to this type. Where a query is nearly at right angles to its
        # key, the norm of the output would magnify that rounding into a mismatch.
        x, results = self._random(7, layer.inputs).to(self._kernels.activations), []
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
                each.recur(rows.clone(), layer, states, batch, outs[-1])
            results.append(torch.cat(outs))
        what = f"a recurrence with heads of size {layer.value_size}"
        self._close(what, *results)
        self._same_bits(what, results[0][7:9], results[0][3:5])

    def sigmoid_gate(self, width: int, columns: int) -> None:
        inputs, results = (self._random(3, width), self._random(3, columns, scale=2)), []
        for each in self._kernels, self._reference:
            x, gates = (own.to(each.activations, copy=True) for own in inputs)
            each.sigmoid_gate(x, gates)
            results.append(x)
        self._close(f"a sigmoid gate of size {width}", *results)

    def _norm_weight(self, like: Tensor) -> Tensor:
        """Some models' own norm weights would magnify rounding into a mismatch."""
        return (1 + self._random(len(like), scale=0.2)).to(like.dtype)
