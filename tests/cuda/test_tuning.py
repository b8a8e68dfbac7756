"""Choosing among options. The times are given, since nothing in the tests is timed."""

import pytest
import torch
import triton

from tokenspool.worker.kernels.cuda.tuning import Tuner
from tokenspool.worker.kernels.interface import KernelError

# Each option's time, and its result.
OPTIONS = {"first": (9, 1.0), "good": (5, 1.0), "other bits": (3, 1 + 2**-23)}
OPTIONS |= {"wrong": (1, 1.1), "cannot run": (2, None)}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def start(card="H100", exact=True):
    """What a worker's start chooses, and which options it has to time for that."""
    timed = []

    def result(option):
        if OPTIONS[option][1] is None:
            raise KernelError("the kernel _matmul cannot run: PTXASError")
        return torch.tensor([[OPTIONS[option][1]]])

    def launch(option):
        timed.append(option)
        return OPTIONS[option][0]

    tuner = Tuner(card, exact, measure=lambda launch: launch())
    chosen = tuner.choose("a shape", [*OPTIONS], result, launch)
    return chosen, timed


def test_the_fastest_option_with_the_first_ones_bits_wins():
    assert start() == ("good", ["first", "good"])


def test_without_exact_an_option_may_round_otherwise_but_not_be_wrong(caplog):
    start()
    caplog.set_level("INFO")
    assert start(exact=False) == ("other bits", ["first", "good", "other bits"])
    assert "tuning does without cannot run: the kernel _matmul cannot run" in caplog.text


def test_a_choice_is_kept_for_its_own_card_and_version_of_triton(monkeypatch):
    start()
    assert start() == ("good", [])
    assert start("A100")[1]
    monkeypatch.setattr(triton, "__version__", "99")
    assert start()[1]


@pytest.mark.parametrize(
    "damage", [b"", b'{"a sha', b"\xff", b"7", b'{"a shape": 5}', b'{"a shape": 1.0}']
)
def test_a_damaged_file_is_tuned_anew(damage):
    start()
    Tuner("H100", exact=True).path.write_bytes(damage)
    assert start() == ("good", ["first", "good"])
    assert start() == ("good", [])


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "tokenspool").touch()
    assert start()[0] == "good"
    assert "Every start will tune" in caplog.text
