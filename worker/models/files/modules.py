"""What makes a checkpoint an embedding model or a reranker, as sentence-transformers reads it.

Its `modules.json` lists a transformer, and then the steps from its hidden states to a vector.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tokenspool.schemas.errors import SetupError

# By their flags in older files, in the order in which their vectors are joined.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ENCODER_HEADS = ("ForMaskedLM", "ForPreTraining")
_BARE_ENCODERS = ("Bert", "Roberta", "XLMRoberta", "MPNet", "DistilBert", "ModernBert")
# Of the transformer's own settings: those that we act on, and those that change no result.
_KNOWN_SETTINGS = {
    *("max_seq_length", "do_lower_case", "modality_config"),
    *("transformer_task", "module_output_name", "unpad_inputs"),
}


class DenseModule(NamedTuple):
    weights: Path
    activation: str  # The name of a class in torch.nn.


@dataclass(frozen=True, slots=True)
class Modules:
    kind: Literal["embed", "rerank"]
    folder: Path  # With the transformer's config, weights and tokenizer.
    files: list[Path] = field(default_factory=list)  # All that were read here, to fingerprint.
    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    dense: tuple[DenseModule, ...] = ()
    normalised: bool = False
    dimensions: int | None = None  # A finished vector is cut to so many numbers.
    sigmoid: bool = False  # A reranker's score goes through one.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    max_tokens: int | None = None
    lower_case: bool = False
    as_chat: bool = False  # A text goes through the chat template.


def read_modules(folder: Path) -> Modules | None:
    """None for a model that generates. Raises SetupError for a module that we cannot run."""
    files: list[Path] = []

    def read(path: Path) -> Any:
        if not path.exists():
            return {}
        files.append(path)
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise SetupError(f"{path} is not JSON: {error}") from None

    first, *steps = read(folder / "modules.json") or [None]
    own = _inside(folder, first) if first else folder
    config, general = read(own / "config.json"), read(folder / "config_sentence_transformers.json")
    [architecture, *_] = config.get("architectures") or [""]
    if architecture.endswith("ForSequenceClassification"):
        modules = _reranker(own, config, general)
    elif general.get("model_type") == "CrossEncoder":
        return None  # A language model that says yes or no, which `candidates` can score.
    elif (
        first
        or architecture.endswith(_ENCODER_HEADS)
        or architecture.removesuffix("Model") in _BARE_ENCODERS
    ):
        modules = Modules("embed", own)
    else:
        return None

    if first and _name(first) != "Transformer":
        raise _unknown(first)
    if modules.kind == "embed" and first:
        modules = _with_steps(modules, [(each, _inside(folder, each)) for each in steps], read)
    elif steps:
        raise _unknown(steps[0])
    settings: dict[str, Any] = next(map(read, sorted(own.glob("sentence_*_config.json"))), {})
    if unknown := [
        name for name, value in settings.items() if value and name not in _KNOWN_SETTINGS
    ]:
        raise SetupError(
            f"the model's sentence_bert_config.json sets {unknown[0]}, which is not supported"
        )
    # sentence-transformers gives every embedding model these two, with no text unless it has one.
    prompts = dict.fromkeys(("query", "document"), "") | (general.get("prompts") or {})
    return replace(
        modules,
        files=[*files, *(each.weights for each in modules.dense)],
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=prompts.get(general.get("default_prompt_name")) or "",
        dimensions=general.get("truncate_dim"),
        max_tokens=settings.get("max_seq_length"),
        lower_case=bool(settings.get("do_lower_case")),
        as_chat="message" in (settings.get("modality_config") or ()),
    )


def _reranker(folder: Path, config: dict[str, Any], general: dict[str, Any]) -> Modules:
    if (labels := len(config.get("id2label") or range(config.get("num_labels", 2)))) != 1:
        raise SetupError(f"the model is a classifier of {labels} labels; a reranker has one score")
    activation = (
        general.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if activation not in ("Identity", "Sigmoid"):
        raise SetupError(f"the reranker's activation, {activation}, is not supported")
    return Modules("rerank", folder, pooling=("cls",), sigmoid=activation == "Sigmoid")


def _with_steps(modules: Modules, steps: list[tuple[dict[str, str], Path]], read: Any) -> Modules:
    """The order must be Pooling, any Dense layers, and then perhaps Normalize."""
    steps = [(step, folder) for step, folder in steps if _name(step) != "Dropout"]
    if not steps:
        raise SetupError(
            "the model's modules.json has no Pooling, so it makes no vector for a text"
        )
    for index, (step, folder) in enumerate(steps):
        name, settings = _name(step), read(folder / "config.json")
        if name == "Pooling" and index == 0:
            if not settings:
                raise SetupError(
                    f"the model has no {folder.name}/config.json, which says how to pool"
                )
            pools_prompt = settings.get("include_prompt", True)
            modules = replace(modules, pooling=_pooling(settings), pools_prompt=pools_prompt)
        elif name == "Dense" and index and not modules.normalised and _is_plain(settings):
            weights = folder / "model.safetensors"
            activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
            modules = replace(modules, dense=(*modules.dense, DenseModule(weights, activation)))
        elif name == "Normalize" and index and _is_plain(settings):
            modules = replace(modules, normalised=True)
        else:
            raise _unknown(step)
    return modules


def _pooling(settings: dict[str, Any]) -> tuple[str, ...]:
    flagged = [
        mode for flag, mode in _POOLING_FLAGS.items() if settings.get(f"pooling_mode_{flag}")
    ]
    given = settings.get("pooling_mode") or flagged or "mean"
    modes = (given,) if isinstance(given, str) else (*given,)
    if unknown := [mode for mode in modes if mode not in _POOLING_FLAGS.values()]:
        raise SetupError(f"the model's pooling mode, {unknown[0]!r}, is not supported")
    return modes


def _is_plain(settings: dict[str, Any]) -> bool:
    names = {settings.get(f"module_{each}_name") for each in ("input", "output")}
    return names <= {None, "sentence_embedding"} and not settings.get("use_residual")


def _name(module: dict[str, str]) -> str:
    """A class of the model's own may have the same name as one of the library's."""
    library, *_, name = f"{module.get('type')}".split(".") * 2
    return name if library == "sentence_transformers" else ""


def _inside(folder: Path, module: dict[str, str]) -> Path:
    if ".." in (path := Path(module.get("path", ""))).parts or path.is_absolute():
        raise SetupError(f"the model's modules.json names {str(path)!r}, outside its folder")
    return folder / path


def _unknown(module: dict[str, str]) -> SetupError:
    return SetupError(
        f"the model's module {module.get('type')} is not supported there; we run a Transformer,"
        " then Pooling, any plain Dense layers and Normalize"
    )
