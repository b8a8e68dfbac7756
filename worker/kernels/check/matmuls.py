"""The checks of matmuls and of experts, in every tile that a step of any size may take.

A large batch repeats a few rows, so the reference computes only those, and needs little memory.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenspool.worker.kernels.check.comparison import Comparison, worst_error
from tokenspool.worker.kernels.interface import KernelError, Kernels
from tokenspool.worker.kernels.layers import Matmul, Routes, Routing, Weight
from tokenspool.worker.kernels.quantised import INTEGER_FORMATS, Matrix, dequantised
from tokenspool.worker.kernels.reference.backend import ReferenceKernels
from tokenspool.worker.kernels.synthetic import quantised_like

ROWS = 9  # Odd, so that no two tiles hold the same rows.
STAND_IN_OUTPUTS, STAND_IN_EXPERT = 80, 40
QUANTISING_ERROR = 0.2  # Of a row of weights. Four bits come to about 0.08.

Run = Callable[[Kernels, Weight, int], Tensor]  # Gives the results for so many rows.


class MatmulCheck(Comparison):
    def linear(self, matmul: Matmul) -> None:
        self._kernels.tune(matmul)
        inputs, like, logits = matmul
        ours, theirs = self._weights(like, min(like.outputs, STAND_IN_OUTPUTS), inputs)
        x = self._random(ROWS, inputs)

        def run(each: Kernels, weight: Weight, rows: int) -> Tensor:
            out = self._blank(rows, weight.outputs, torch.float32 if logits else each.activations)
            each.linear(_repeated(x.to(each.activations), rows), weight, out)
            return out

        crowds = [step + ROWS for step in self._kernels.row_steps(matmul)]
        what = f"a matmul of {inputs} inputs by {ours.outputs} outputs"
        self._compare(what, run, ours, theirs, crowds)

    def grouped_linear(self, matmul: Matmul, routing: Routing) -> None:
        self._kernels.tune(matmul)
        like, (experts, chosen, _) = matmul.weight, routing
        outputs, inputs = (min(each, STAND_IN_EXPERT) for each in (like.outputs, matmul.inputs))
        ours, theirs = self._weights(like, outputs, inputs, (experts,))
        x, scores = self._random(ROWS, theirs.matrix.shape[-1]), self._random(ROWS, experts)

        def run(each: Kernels, weight: Weight, rows: int) -> Tensor:
            """Each row's results for all its experts, side by side."""
            routes = self._routes(self._reference, _repeated(scores, rows), routing)
            own = _repeated(x.to(each.activations), rows)
            out = self._blank(rows * chosen, weight.outputs, each.activations)
            each.grouped_linear(own if weight.gate else own[routes.rows], weight, routes, out)
            return out[routes.places].flatten(1)

        crowds = [step * experts // chosen + 1 for step in self._kernels.row_steps(matmul)]
        self._compare(f"a mixture of {experts} experts", run, ours, theirs, crowds)

    def routing(self, routing: Routing, columns: int, shared: bool) -> None:
        """The choice of experts, and the sum of their `columns` outputs."""
        rows = 1100 if self._device.type == "cuda" else ROWS  # A GPU sorts them in several blocks.
        scores, more = self._random(rows, routing.experts), self._random(ROWS, columns)
        ours, theirs = (self._routes(k, scores, routing) for k in (self._kernels, self._reference))
        what = f"a mixture of {routing.experts} experts"
        if not all(map(torch.equal, (ours.experts, *ours[2:]), (theirs.experts, *theirs[2:]))):
            raise KernelError(f"{what} chooses or sorts otherwise than the reference")
        self._close(what, ours.shares, theirs.shares, dtype=torch.float32)

        x, outs = self._random(ROWS * routing.chosen, columns), []
        routes = self._routes(self._reference, scores[:ROWS], routing)
        for each in self._kernels, self._reference:
            kind = each.activations
            outs.append(self._blank(ROWS, columns, kind))
            each.mix_experts(x.to(kind), routes, more.to(kind) if shared else None, outs[-1])
        self._close(what, *outs)

    def _compare(
        self, what: str, run: Run, ours: Weight, theirs: Weight, crowds: list[int]
    ) -> None:
        expected, first = run(self._reference, theirs, ROWS), run(self._kernels, ours, ROWS)
        integers = (
            self._kernels.name == "c" and getattr(ours.matrix, "format", 0) in INTEGER_FORMATS
        )
        close = partial(self._close, dtype=torch.int8 if integers else None)
        close(what, first, expected)
        for rows in 1, *crowds:
            out = run(self._kernels, ours, rows)
            close(f"{what}, in a batch of {rows},", out, expected)
            self._same_bits(what, out, first)

    def _routes(self, kernels: Kernels, scores: Tensor, routing: Routing) -> Routes:
        routes = Routes.empty(len(scores), routing, self._device)
        kernels.route(scores.clone(), routing, routes)
        return routes

    def _weights(
        self, like: Weight, outputs: int, inputs: int, experts: tuple[int, ...] = ()
    ) -> tuple[Weight, Weight]:
        """The model's own weight if the reference can read it, or else a small one of its kind."""
        if isinstance(self._kernels, ReferenceKernels):
            return like, like
        shape = *experts, (2 if like.gate else 1) * outputs, inputs
        plain = self._random(*shape, scale=inputs**-0.5)
        matrix: Matrix = plain
        if not isinstance(like.matrix, Tensor):
            if like.matrix.balance is None:
                matrix = quantised_like(like.matrix, shape, self._device)
            else:
                matrix = self._kernels.quantise(plain, like.matrix.format)
                rows = dequantised(matrix)[..., :inputs].flatten(0, -2)
                if not worst_error(rows, plain.flatten(0, -2)) < QUANTISING_ERROR:
                    raise KernelError("quantising gives other weights than it was given")
        bias = None if like.bias is None else self._random(*shape[:-1], scale=0.5)
        ours = self._kernels.pack(matrix, bias, like.gate)
        theirs = self._reference.pack(dequantised(matrix)[..., :inputs], bias, like.gate)
        return replace(ours, scale=like.scale), replace(theirs, scale=like.scale)


def _repeated(x: Tensor, rows: int) -> Tensor:
    return x[torch.arange(rows, device=x.device) % len(x)]
