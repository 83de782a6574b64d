"""Machines whose compiler, cache or GPU cannot serve get kernels, or else the reference and one true warning."""

import ctypes
import errno
import fcntl
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opspack
from opspack import __main__ as report
from opspack.runtime import cache, cpu, cuda, cxx, dispatch, driver, nvrtc, sources
from opspack.runtime.sources import CompileError, CompilerMissingError, Source
from tests import emulator

ROOT = Path(__file__).parents[2]
REAL = shlex.join(cxx._compilers()[0]._command) if cxx._compilers() else None
needs_nvrtc = pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
pytestmark = pytest.mark.skipif(REAL is None, reason="needs a C++ compiler")


def forget(monkeypatch):
    """As in a new process."""
    monkeypatch.setattr(cxx, "_compilers", functools.cache(cxx._compilers.__wrapped__))
    monkeypatch.setattr(dispatch, "_warned", set())
    for module, name in (
        (cpu, "load_kernel"),
        (cuda, "load_kernel"),
        (driver, "api"),
        (nvrtc, "_bindings"),
        (nvrtc, "probe"),
    ):
        monkeypatch.setattr(module, name, sources.remembered(getattr(module, name).__wrapped__))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPACK_CACHE_DIR", str(tmp_path / "kernels"))
    forget(monkeypatch)
    return tmp_path / "kernels"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes shell scripts the only compilers. Each notes its calls in the file that is returned."""
    folder, which = tmp_path / "a folder", shutil.which
    folder.mkdir()
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: which(name, path=folder))

    def script(name, body):
        (folder / name).write_text(f'#!/bin/sh\necho "$*" >> "{tmp_path}/calls"\n{body}\n')
        (folder / name).chmod(0o755)
        return tmp_path / "calls"

    return script


def warnings_of_ops(device="cpu"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert opspack.invert_permute(torch.tensor([1, 2, 0], device=device)).tolist() == [2, 0, 1]
            assert opspack.offsets_range(torch.tensor([0, 2], device=device), 3).tolist() == [0, 1, 0]
    return [str(warning.message) for warning in caught]


def reported(label):
    return dict(report._lines())[label]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("echo 'xcode-select: note: No developer tools were found' >&2; exit 1", "No developer tools"),
        ("exit 3", "exit status 3"),
        ("exit 0", "No such file"),
        (f'exec {REAL} -nostdinc "$@"', "error"),
        ('[ "$1" = --version ] && exit; for last; do :; done; echo for another machine > "$last"', "cannot be loaded"),
        (f'exec {REAL} -fvisibility=hidden "$@"', "does not export"),
    ],
    ids=["bare Mac", "mute", "idle", "no headers", "cross compiler", "no exports"],
)
def test_a_compiler_that_cannot_serve_is_tried_once(install, body, cause):
    calls = install("g++", body)
    (warning,) = warnings_of_ops()
    assert "slow PyTorch reference on cpu" in warning and "g++" in warning and cause in warning
    assert len(calls.read_text().splitlines()) == 3  # Its version, one kernel and the probe.
    assert reported("cpu").startswith("PyTorch reference") and cause in reported("cpu")


def test_the_next_compiler_serves_and_needs_no_openmp(install):
    install("g++", "exit 1")
    install("clang++", f'case "$* " in *"-fopenmp "*) exit 1;; esac; exec {REAL} "$@"')
    assert warnings_of_ops() == [] and cache.usage()[0] == 2
    assert reported("cpu").startswith("C++ kernels")


def test_a_filled_cache_serves_beside_a_broken_compiler(install, monkeypatch):
    install("g++", f'exec {REAL} "$@"')
    assert warnings_of_ops() == []
    forget(monkeypatch)
    install("g++", "exit 1")
    assert warnings_of_ops() == []


def test_cxx_may_be_a_path_with_spaces(install, monkeypatch, tmp_path):
    install("mine", f'exec {REAL} "$@"')
    monkeypatch.setenv("CXX", str(tmp_path / "a folder" / "mine"))
    assert reported("cpu").startswith("C++ kernels")


def test_a_fault_in_a_shared_header_stays_an_error(tmp_path, monkeypatch):
    shutil.copytree(sources.CSRC, tmp_path / "csrc")
    (tmp_path / "csrc/common/base.h").write_text("#error our own fault\n")
    monkeypatch.setattr(cxx, "CSRC", tmp_path / "csrc")
    for _ in range(2):
        with pytest.raises(CompileError, match="our own fault"):
            warnings_of_ops()


def mount_noexec(monkeypatch, folder):
    load = ctypes.CDLL

    def refusing(path, *rest):
        if str(path).startswith(str(folder)):
            raise OSError(f"{path}: failed to map segment from shared object")
        return load(path, *rest)

    monkeypatch.setattr(ctypes, "CDLL", refusing)


@pytest.mark.parametrize("noexec", ["kernels", "temporary", ""], ids=["cache", "temporary", "both"])
def test_noexec_directories(tmp_path, monkeypatch, noexec):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    mount_noexec(monkeypatch, tmp_path / noexec)
    assert ["mounted noexec" in warning for warning in warnings_of_ops()] == ([] if noexec else [True])
    assert reported("cpu").startswith("C++ kernels" if noexec else "PyTorch reference")


def test_no_directory_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPSPACK_CACHE_DIR", str(tmp_path / "file" / "kernels"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    (warning,) = warnings_of_ops()
    assert "slow PyTorch reference" in warning and "set OPSPACK_CACHE_DIR" in warning
    assert "cannot be kept there" in reported("cache")


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_file_system_without_locks(home, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert cache.fetch("kernel", lambda: "cc", lambda: b"binary").parent == home


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch may have no such threads")
def test_kernels_run_on_torchs_threads(monkeypatch):
    """The earliest of the faults that racing threads report is the one that is raised."""
    permute, starts = torch.arange(1 << 20), []
    permute[1000:] += 1 << 20
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    start = kind(cpu.thread_starter())
    counted = kind(lambda *arguments: starts.append(arguments[2]) or start(*arguments))
    monkeypatch.setattr(cpu, "thread_starter", lambda: ctypes.cast(counted, ctypes.c_void_p).value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with pytest.raises(IndexError, match=rf"\[1000\] = {1000 + (1 << 20)}"):
        opspack.group_index_select_dim0([torch.zeros(1 << 20)], [permute])
    assert starts == [3]


def as_nvrtc_12_8(monkeypatch):
    known = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]
    bindings = SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, known), nvrtcVersion=lambda: (0, 12, 8))
    monkeypatch.setattr(nvrtc, "_bindings", lambda: bindings)


def test_the_nearest_architecture_of_the_same_major_version(monkeypatch):
    as_nvrtc_12_8(monkeypatch)
    assert [nvrtc.nearest(number) for number in (70, 87, 88, 90, 103, 121)] == [70, 87, 86, 90, 100, 120]


@pytest.mark.parametrize(("architecture", "cure"), [(61, "sm_70 or later, not sm_61"), (110, "a newer CUDA")])
def test_a_gpu_that_cannot_be_served(monkeypatch, architecture, cure):
    as_nvrtc_12_8(monkeypatch)
    with pytest.raises(CompilerMissingError, match=cure):
        nvrtc.binary(Source.of("jagged/link.cu", {}), architecture)


@needs_nvrtc
def test_a_gpu_that_is_newer_than_nvrtc():
    assert b"sm_90" in nvrtc.binary(Source.of("jagged/link.cu", {}), 99).read_bytes()


@needs_nvrtc
def test_a_broken_nvrtc_is_told_from_a_broken_kernel(monkeypatch):
    with pytest.raises(CompileError, match="INDEX"):
        nvrtc.binary(Source.of("transfer/keep_last.cu", {}), 90)
    monkeypatch.setattr(nvrtc, "_LANGUAGE", ["--unknown-to-this-nvrtc"])
    with pytest.raises(CompilerMissingError, match=r"cannot compile a test program for sm_80 \(.*unknown-to"):
        nvrtc.binary(Source.of("jagged/link.cu", {}), 80)


def hide_bindings(monkeypatch):
    for name in ("cuda.bindings.driver", "cuda.bindings.nvrtc"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize(
    ("versions", "cure"),
    [({"cuda": "12.8", "hip": None}, 'pip install "cuda-bindings==12.*"'), ({"hip": "7.0"}, "no kernels for ROCm")],
)
def test_missing_bindings_name_their_cure(monkeypatch, versions, cure):
    hide_bindings(monkeypatch)
    for name, value in versions.items():
        monkeypatch.setattr(torch.version, name, value)
    for function in (driver.api, nvrtc.version):
        with pytest.raises(CompilerMissingError) as caught:
            function()
        assert cure in str(caught.value)


@pytest.mark.gpu
def test_the_report_on_a_gpu():
    assert reported("cuda:0").endswith(f"compiled at first use by {nvrtc.version()}")


@pytest.mark.gpu
def test_an_old_gpu_gets_the_reference(monkeypatch):
    monkeypatch.setattr(cuda, "architecture", lambda index: 61)
    monkeypatch.setattr(cuda, "_module", cuda._module.__wrapped__)
    (warning,) = warnings_of_ops("cuda")
    assert "reference on cuda" in warning and "not sm_61" in warning and "not sm_61" in reported("cuda:0")


WITHOUT_BINDINGS = """
import sys, warnings, torch
torch.zeros(1, device="cuda")
sys.modules["cuda.bindings.driver"] = sys.modules["cuda.bindings.nvrtc"] = None
import opspack

ids, offsets = torch.tensor([2, 4], device="cuda"), torch.tensor([0, 1, 2], device="cuda")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for cache_rows in (None, 4):
        module = opspack.TableBatchedEmbedding(
            [opspack.Table("a", 9, 4)], device="cuda", location="host", cache_rows=cache_rows
        )
        optimizer, expected = opspack.optim.SGD(module.parameters(), lr=1.0), module.table("a").cpu().clone()
        module(ids, offsets).sum().backward()
        optimizer.step()
        expected[[2, 4]] -= 1
        torch.testing.assert_close(module.table("a").cpu(), expected)
    pair = opspack.HostDeviceBufferPair.from_tensor(torch.zeros(9, 4), device="cuda")
    pair.host.fill_(1)
    pair.sync_to_device(ids)
    assert pair.host.is_pinned() and pair.dev[:, 0].nonzero().flatten().tolist() == [2, 4]
ours = [str(warning.message) for warning in caught if "opspack" in str(warning.message)]
assert len(ours) == 1 and "cuda-bindings==" in ours[0], ours
"""


@pytest.mark.gpu
def test_host_memory_without_bindings():
    result = subprocess.run([sys.executable, "-c", WITHOUT_BINDINGS], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
