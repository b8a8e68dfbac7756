"""Running the checks, and handing an operation that fails one to the library's kernels."""

import logging
from collections.abc import Callable, Iterable, Set
from importlib.metadata import version
from typing import NamedTuple

import torch

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.schemas.operations import Operation
from tokenspool.worker.kernels.interface import KernelError, Kernels
from tokenspool.worker.kernels.library.fallbacks import FALLBACKS, MixedKernels

log = logging.getLogger(__name__)


class Trial(NamedTuple):
    operations: tuple[Operation, ...]  # Those whose kernels it runs.
    run: Callable[[], object]


def pass_trials(kernels: Kernels, trials: Iterable[Trial], exact: bool) -> None:
    """Raises SetupError if a trial fails, and no fallback that is allowed makes it pass."""
    waiting, passed = [*trials], list[Trial]()
    while waiting:
        trial = waiting.pop(0)
        if failure := _failure(trial):
            fallen = _fall_back(kernels, trial, failure, exact)
            # What passed on our kernels has yet to on the library's.
            waiting += [each for each in passed if fallen.intersection(each.operations)]
        passed.append(trial)


def _failure(trial: Trial) -> Exception | None:
    torch.manual_seed(0)
    try:
        trial.run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A library's kernel or a bad launch can fail in any way.
        return error
    return None


def _fall_back(kernels: Kernels, trial: Trial, failure: Exception, exact: bool) -> set[Operation]:
    """Returns the operations that have gone to the library: one alone if that is enough."""
    if not isinstance(kernels, MixedKernels):
        raise _refusal(kernels, failure, "--backend reference does without them")
    before, ours = kernels.library, [o for o in trial.operations if o not in kernels.library]
    free = [each for each in ours if kernels.choices.get(each) != "own"]
    allowed = [each for each in free if FALLBACKS[each].same_bits or not exact]
    for blamed in [{each} for each in allowed] + [{*allowed}] * (len(allowed) > 1):
        kernels.use_library(before | blamed)
        if not _failure(trial):
            _report(kernels, blamed, failure)
            return blamed
    if allowed != free:
        advice = "the library's would lose the same bits, so they run only without --exact"
    elif free != ours:
        advice = "--kernels rules out the library's"
    elif ours:  # After a bad access to memory, nothing more runs on a GPU in the same process.
        advice = f"try --kernels {','.join(f'{each}=library' for each in ours)}, or --engine vllm"
    else:
        advice = "try --engine vllm"
    raise _refusal(kernels, failure, advice)


def _report(kernels: Kernels, blamed: Set[Operation], failure: Exception) -> None:
    costs = {FALLBACKS[each].cost for each in blamed}
    costs |= {"no CUDA graphs" for each in blamed if not FALLBACKS[each].capturable}
    log.warning(
        "%s falls back to PyTorch's library kernels, because %s (%s). The cost: %s.",
        *(" and ".join(sorted(blamed)), _cause(failure), _versions(kernels)),
        "; ".join(sorted(costs)),
        exc_info=failure.__cause__,  # Only a kernel that cannot run has a traceback to show.
    )


def _refusal(kernels: Kernels, failure: Exception, advice: str) -> SetupError:
    if failure.__cause__ or not isinstance(failure, KernelError):
        log.error("A kernel cannot run.", exc_info=failure)
    where = f"the {kernels.name} kernels failed their check on {kernels.device}"
    return SetupError(f"{where}: {_cause(failure)} ({_versions(kernels)}); {advice}")


def _cause(failure: Exception) -> str:
    named = "" if isinstance(failure, KernelError) else f"{type(failure).__name__}: "
    return named + first_line(failure)


def _versions(kernels: Kernels) -> str:
    packages = ["torch"] + ["triton"] * (kernels.name == "triton")
    card = [torch.cuda.get_device_name(kernels.device)] if kernels.device.type == "cuda" else []
    return ", ".join([*card, *(f"{each} {version(each)}" for each in packages)])
