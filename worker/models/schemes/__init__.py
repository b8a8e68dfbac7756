"""How published checkpoints store quantised weights. Each scheme is read into `Quantised`.

A module is quantised if the checkpoint has its scheme's tensors for it, and plain if it has a plain
weight. That honours every format's list of unquantised modules, however the list spells them.
"""

from collections.abc import Callable
from typing import Any

from tokenspool.worker.models.schemes import awq, compressed_tensors, fp8, gptq, mxfp4
from tokenspool.worker.models.schemes.scheme import Scheme, unsupported

# By `quant_method`. Each refuses the settings that it does not implement.
SCHEMES: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "awq": awq.scheme,
    "compressed-tensors": compressed_tensors.scheme,
    "fp8": fp8.scheme,
    "gptq": gptq.scheme,
    "mxfp4": mxfp4.scheme,
}


def scheme_of(config: Any) -> Scheme | None:
    found = (getattr(c, "quantization_config", None) for c in (config, config.get_text_config()))
    if not (settings := next(filter(None, found), None)):
        return None
    if (method := settings.get("quant_method")) not in SCHEMES:
        raise unsupported(f"the method {method!r}")
    return SCHEMES[method](settings)
