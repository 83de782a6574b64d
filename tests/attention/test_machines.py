"""The kernels on GPUs that are not here: what they compile to, and what stands in where they cannot run."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import opspack
from opspack.attention.kernels import cuda, tilings
from opspack.attention.kernels.problem import Problem
from opspack.jagged.kernels import matmul
from opspack.meta.attention import Arguments
from opspack.runtime import dispatch, nvrtc
from opspack.runtime.sources import Source
from tests import emulator
from tests.attention import ahead
from tests.attention.plain import Case, check
from tests.jagged.plain import offsets_of


def test_the_list_has_each_tile_once_and_the_longest_first(device, monkeypatch):
    if device == "cpu":
        emulator.install(monkeypatch)
    lengths = torch.randint(40, (2100,))  # They take several blocks.
    lengths[[5, 2099]] = torch.tensor([300, 17000])
    offsets = offsets_of(lengths, 20)
    rows = torch.empty(int(offsets[-1]) + 5, 1, 1, device=device)
    problem = Problem.of(Arguments(*[rows] * 3, offsets.to(device), None, None, "silu", True, None, 1.0, None, 0, None))
    tiles = cuda._tiles_and_grid(problem, tilings.Tiling(16, 16, 4, 1), False)[0].tolist()
    found = [(start, length, history, first) for start, _, _, length, history, first, *_ in tiles[1 : 1 + tiles[0][0]]]
    spans = [(start, length, length) for start, length in zip(offsets.tolist(), lengths.tolist(), strict=False)]
    spans += [(0, 20, -1), (int(offsets[-1]), 5, -1)]
    assert sorted(found) == sorted((*span, first) for span in spans for first in range(0, span[1], 16))
    counts = [-(-length // 16) for _, length, history, _ in found if history >= 0]
    assert counts == sorted(counts, reverse=True)


@pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
def test_the_listing_kernel_compiles():
    assert nvrtc.binary(Source.of("attention/list_tiles.cu", {}), 75).read_bytes().startswith(b"\x7fELF")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them, and this one replaces the driver")
@pytest.mark.parametrize(("architecture", "activation", "instruction"), [(90, "silu", "wgmma"), (86, "softmax", "mma")])
def test_the_triton_kernels_compile(monkeypatch, architecture, activation, instruction):
    pytest.importorskip("triton")
    compiled = ahead.install(monkeypatch, architecture)
    (q, k, v, offsets), _ = Case((300,), width=128, v_width=128, dtype=torch.bfloat16).arguments("cpu")
    opspack.jagged_attention(q.requires_grad_(), k, v, offsets, activation=activation, context=1).sum().backward()
    ptx = {binary.name: binary.asm["ptx"] for binary, _ in compiled}
    assert all(instruction in ptx[name] and "cp.async" in ptx[name] for name in ("attend", "differentiate"))
    assert not any("atom." in text for text in ptx.values())


class Failing:
    """A kernel that raises what `fault` makes of each launch's constants."""

    def __init__(self, fault):
        self.fault, self.attempts = fault, []

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, **constants):
        self.attempts.append((constants.get("TILE"), constants.get("STEP"), constants.get("num_stages")))
        if error := self.fault(constants):
            raise error


@pytest.fixture
def failing(monkeypatch):
    def install(fault, probe=lambda constants: None):
        monkeypatch.setattr(cuda, "_flash", lambda: SimpleNamespace(attend=kernel, differentiate=kernel))
        monkeypatch.setattr(matmul, "_tiles", lambda: SimpleNamespace(probe=Failing(probe)))
        return (kernel := Failing(fault))

    emulator.install(monkeypatch)
    monkeypatch.setattr(cuda, "_architecture", lambda device: 86)
    for module, name in (cuda, "_fitted"), (cuda, "_flaws"), (matmul, "_flaws"):
        monkeypatch.setattr(module, name, {})
    monkeypatch.setattr(dispatch, "_warned", set())
    return install


def test_a_tiling_that_is_too_large_shrinks_once(failing):
    too_large = pytest.importorskip("triton.runtime.errors").OutOfResources(2, 1, "shared memory")
    kernel = failing(lambda constants: too_large if constants["TILE"] > 16 else None)
    for _ in range(2):
        opspack.jagged_attention(*Case(dtype=torch.float16).arguments("cpu")[0])
    *refused, fitted, again = kernel.attempts
    assert fitted == again == (16, 16, 1) and len(set(refused)) == len(refused) > 1


def test_triton_without_a_c_compiler(failing):
    kernel = failing(*[lambda constants: RuntimeError("Failed to find C compiler.")] * 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(Case(), "cpu")
    (warning,) = [str(warning.message) for warning in caught if "opspack" in str(warning.message)]
    assert "for attention: Triton" in warning and len(kernel.attempts) == 1


def test_a_fault_in_our_kernel_stays_an_error(failing):
    failing(lambda constants: RuntimeError("our own fault"))
    with pytest.raises(RuntimeError, match="our own fault"):
        check(Case(), "cpu")
