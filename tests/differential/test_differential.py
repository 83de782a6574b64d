"""Every op against its reference, on seeded random inputs of which two in five are malformed.

If the reference raises, the kernels must too. Otherwise the results, the gradients and the warnings must agree.
`OPSPACK_DRAWS` is the number of seeds for each op, or `first:end`.
"""

import os

import pytest
import torch

import opspack
from opspack.jagged.kernels import matmul
from opspack.runtime import dispatch
from tests.attention.conftest import interpret
from tests.conftest import CUDA
from tests.differential import attention, dynamic, embeddings, jagged, quantized, sparse, transfer
from tests.differential.draws import DRAWS_PER_STYLE, Draw
from tests.differential.harness import Call, compare
from tests.jagged.conftest import interpreted_tiles

FAMILIES = embeddings, dynamic, jagged, attention, sparse, transfer, quantized
CASES = {name: case for family in FAMILIES for name, case in family.CASES.items()}
"""A key is the public names that the case covers and then its variant, joined by dashes."""

BUDGETS = {"cpu": 2**17, "emulated": 2**14, "cuda": 2**18}
SHORT_EMULATION = 2  # Without `OPSPACK_DRAWS`, the emulator takes a well-formed draw and a malformed one.


def seeds_by_style():
    *first, end = map(int, os.environ.get("OPSPACK_DRAWS", "10").split(":"))
    seeds = range(*first, end)
    starts = range(seeds.start - seeds.start % DRAWS_PER_STYLE, end, DRAWS_PER_STYLE)
    return [range(max(start, seeds.start), min(start + DRAWS_PER_STYLE, end)) for start in starts]


@pytest.mark.parametrize("backend", ["cpu", "emulated", CUDA], indirect=True)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seeds", seeds_by_style(), ids=lambda seeds: f"from{seeds.start}")
def test_agrees(request, monkeypatch, backend, name, seeds):
    kind = request.node.callspec.params["backend"]
    if kind == "emulated":
        monkeypatch.setattr(matmul, "_tiles", interpreted_tiles)
        if name in attention.CASES:
            interpret(monkeypatch)
        seeds = seeds if "OPSPACK_DRAWS" in os.environ else seeds[:SHORT_EMULATION]
    failures = []
    for seed in seeds:
        test = f"{request.node.nodeid.partition('[')[0]}[from{seed}-{name}-{kind}]"
        again = f"OPSPACK_DRAWS={seed}:{seed + 1} pytest '{test}'"
        print(again, flush=True)  # With -s, the last line names a draw that crashes the process.
        try:
            compare(CASES[name], Draw(name, seed, BUDGETS[kind], kind != "cpu"), backend)
        except Exception as error:
            failures.append((f"{name} fails on seed {seed}: {error}\n{again}", error))
            if len(failures) == 4:
                break
    if failures:
        raise AssertionError("\n\n".join(text for text, _ in failures)) from failures[0][1]


def test_every_public_op_has_a_case():
    covered = {part for name in CASES for part in name.split("-")}
    assert {*opspack.__all__, *opspack.optim.__all__} - covered == {
        "Delta",
        "Table",
        "check",
        "compat",
        "graphed",
        "optim",
        "package",
        "quantize",
        "replicate",
        "warm_start",
    }


def _raise():
    raise ValueError("bad data")


@pytest.mark.parametrize(
    ("native", "reference", "message"),
    [
        (lambda: torch.ones(2), lambda: torch.zeros(2), "result 0 differs"),
        (lambda: torch.ones(2), _raise, "the reference raised ValueError"),
        (_raise, lambda: torch.ones(2), "the kernels ValueError"),
    ],
    ids=["wrong value", "silent", "false alarm"],
)
def test_a_disagreement_is_noticed(native, reference, message):
    backends = dispatch.Backends(native, native, reference)
    with pytest.raises(AssertionError, match=message):
        compare(lambda draw: Call(lambda side: backends(torch.device("cpu"))), Draw("", 1, 1, False), "cpu")
