"""From a checkpoint and its modules to an embedder on a back end."""

import copy

import torch

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.check.trials import pass_trials
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import Activation
from tokenspool.worker.kernels.library.backend import LibraryKernels
from tokenspool.worker.models.families import build_decoder, family_of
from tokenspool.worker.models.files.checkpoint import LAYER_KINDS, Checkpoint
from tokenspool.worker.models.files.modules import DenseModule, Modules
from tokenspool.worker.models.load import FORMATS, kernels_for
from tokenspool.worker.models.pooling.bert import BareNames, Bert, classifier, is_bert, is_unneeded
from tokenspool.worker.models.pooling.embedder import Dense, Embedder
from tokenspool.worker.models.pooling.interface import Encoder
from tokenspool.worker.models.pooling.last_token import LastToken
from tokenspool.worker.models.ranks import ALONE
from tokenspool.worker.models.reader import Reader
from tokenspool.worker.models.schemes import scheme_of
from tokenspool.worker.models.tensors import Stored, Tensors, refuse_unused
from tokenspool.worker.models.trials import distinct

_ACTIVATIONS = {
    "Identity": None,
    "Tanh": Activation.TANH,
    "GELU": Activation.GELU,
    "ReLU": Activation.RELU,
}


@torch.inference_mode()
def load_embedder(
    checkpoint: Checkpoint, modules: Modules, options: KernelOptions, context: int
) -> Embedder:
    """Load and check it. `context` is the longest text, in tokens."""
    config, quantize = checkpoint.config, FORMATS.get(options.quantize)
    native = is_bert(config) or _is_native_decoder(checkpoint, modules)
    needs = {
        "--exact": options.exact,
        "--quantize": quantize,
        "a quantised checkpoint": scheme_of(config),
    }
    if not native and (need := next(filter(needs.get, needs), None)):
        raise SetupError(f"{need} needs a model of a native family; see docs/embeddings.md")
    if not native:  # Our kernels' threads would only be in the way of torch's.
        options = options._replace(kernels="all=library", backend="auto")
    kernels, dense = kernels_for(checkpoint, native, options, ALONE), []
    tensors = Tensors(checkpoint.shards, kernels.device)
    encoder: Encoder
    if is_bert(config):
        reader = Reader(
            config, stored := Stored(BareNames(tensors)), kernels, context, ALONE, quantize
        )
        encoder, dense = Bert(reader), classifier(reader) if modules.kind == "rerank" else []
        refuse_unused(name for name in stored.unused if not is_unneeded(name))
    elif native:
        headless = copy.deepcopy(config)
        headless.tie_word_embeddings = True  # It may have no head, and none is ever run.
        encoder = LastToken(build_decoder(headless, tensors, kernels, context, ALONE, quantize))
    else:
        from tokenspool.worker.models.pooling.transformers_encoder import TransformersEncoder

        assert isinstance(kernels, LibraryKernels)
        kernels.name = "transformers"
        encoder = TransformersEncoder(checkpoint, kernels, scores=modules.kind == "rerank")
    for module in modules.dense:
        inputs = dense[-1].weight.outputs if dense else encoder.hidden * len(modules.pooling)
        dense.append(_dense(module, inputs, kernels))
    embedder = Embedder(encoder, modules.pooling, dense)
    if kernels.name == "c":
        torch.set_num_threads(1)  # Its idle threads would spin on the cores that ours need.
    if native and kernels.name != "reference":
        pass_trials(kernels, distinct(embedder.trials(options.exact)), options.exact)
    return embedder


def _is_native_decoder(checkpoint: Checkpoint, modules: Modules) -> bool:
    kinds = getattr(checkpoint.config.get_text_config(), "layer_types", None) or ()
    attends = {*kinds} <= LAYER_KINDS
    return (
        modules.pooling == ("lasttoken",) and attends and family_of(checkpoint.config) is not None
    )


def _dense(module: DenseModule, inputs: int, kernels: Kernels) -> Dense:
    if module.activation not in _ACTIVATIONS:
        raise SetupError(f"a Dense module's activation, {module.activation}, is not supported")
    if not module.weights.exists():
        raise SetupError(f"the model has no {module.weights}; only safetensors are loaded")
    stored = Stored(Tensors([module.weights], kernels.device))
    matrix = stored.tensor("linear.weight", -1, inputs)
    bias = stored.tensor("linear.bias", len(matrix)) if stored.has("linear.bias") else None
    refuse_unused(stored.unused)
    return Dense(inputs, kernels.pack(matrix, bias), _ACTIVATIONS[module.activation])
