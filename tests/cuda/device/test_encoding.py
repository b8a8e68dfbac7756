"""An encoder's kernels, by the start-up check and as a whole model against transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from support.checkpoints import SMALL, with_random_norm_weights
from tokenspool.worker.engine.native.pooling import NativePooler
from tokenspool.worker.kernels.check.encoding import EncodingCheck
from tokenspool.worker.kernels.layers import Activation, Attention, Reduction
from tokenspool.worker.models.pooling.bert import Bert
from tokenspool.worker.models.pooling.embedder import Embedder
from tokenspool.worker.models.ranks import ALONE
from tokenspool.worker.models.reader import Reader
from tokenspool.worker.models.tensors import Stored
from tokenspool.worker.tokens import Text


def test_each_kernel_passes_the_check(kernels_for, dtype):
    check = EncodingCheck(kernels := kernels_for(dtype, exact=True), exact=True)
    for head_size in 32, 26:
        check.attention(Attention(2, 2, head_size, head_size**-0.5))
    check.layer_norm(312)
    for activation in Activation:
        check.activation(activation, 104, kernels.activations)
    for reduction in Reduction:
        check.pooling(reduction, 312)
    assert kernels.name == "triton"


@pytest.mark.parametrize("mode", ["mean", "cls"])
def test_bert_gives_transformers_vectors_with_the_same_bits_in_a_crowd(kernels_for, device, mode):
    config = AutoConfig.for_model("bert", **SMALL | {"vocab_size": 50, "num_hidden_layers": 1})
    peer = with_random_norm_weights(AutoModel.from_config(config)).to(device)
    reader = Reader(config, Stored(peer.state_dict()), kernels_for(exact=True), 128, ALONE, None)
    pooler = NativePooler(Embedder(Bert(reader), [mode], []), step_tokens=128)
    texts = [Text(torch.randint(50, [length]).tolist()) for length in (70, 1, 19)]

    def vectors(texts):
        pooler.add("job", texts, 0)
        [(_, vectors)] = pooler.step()
        return torch.from_numpy(vectors)

    together = vectors(texts)
    assert torch.equal(together[2:], vectors(texts[2:]))
    for text, vector in zip(texts, together, strict=True):
        [states] = peer(torch.tensor([text.ids], device=device)).last_hidden_state.cpu()
        expected = states.mean(0) if mode == "mean" else states[0]
        torch.testing.assert_close(vector, expected, rtol=0, atol=1e-4)
