"""The disk cache of kernels, and what happens without a compiler."""

import os
import stat

import pytest

from opspack.runtime import cache, cpu, cxx, dispatch
from opspack.runtime.sources import CompileError, CompilerMissingError, Source
from tests.tbe import plain


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPACK_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def fetch(builds, compiler="cc 1"):
    return cache.fetch("kernel", lambda: compiler, lambda: builds.append(compiler) or b"binary")


def no_compiler():
    raise CompilerMissingError("no C++ compiler was found; install g++")


def test_builds_once_for_each_compiler(home):
    builds = []
    assert fetch(builds) == fetch(builds) != fetch(builds, "cc 2")
    assert builds == ["cc 1", "cc 2"] and cache.usage() == (2, 2 * (6 + 32))
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


@pytest.mark.parametrize("kept", [0, 3, 37])
def test_an_entry_that_was_cut_short_is_rebuilt(home, kept):
    builds = []
    entry = fetch(builds)
    entry.write_bytes(entry.read_bytes()[:kept])
    assert fetch(builds).read_bytes().startswith(b"binary") and len(builds) == 2


def test_a_filled_cache_serves_without_a_compiler(home):
    with pytest.raises(CompilerMissingError):
        cache.fetch("kernel", no_compiler, bytes)
    assert fetch([]) == cache.fetch("kernel", no_compiler, bytes)


def test_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPSPACK_CACHE_DIR", str(tmp_path / "file" / "kernels"))
    with pytest.warns(RuntimeWarning, match="Set OPSPACK_CACHE_DIR"):
        assert fetch([]).read_bytes().startswith(b"binary")


def test_a_cache_that_others_can_write_to_is_not_read(home):
    builds = []
    entry = fetch(builds)
    home.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write to it"):
        assert fetch(builds) != entry
    assert len(builds) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_compile_once(home, tmp_path, monkeypatch):
    compile_, source = cxx.Compiler.compile, Source.of("tbe/merge.cpp", {"RAW": False})

    def counted(*arguments):
        (tmp_path / f"built by {os.getpid()}").touch()
        return compile_(*arguments)

    monkeypatch.setattr(cxx.Compiler, "compile", counted)
    children = []
    for _ in range(8):
        if (child := os.fork()) == 0:
            try:
                cpu.Kernel(source, "tbe_merge")
                os._exit(0)
            finally:
                os._exit(1)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    assert len(list(tmp_path.glob("built by *"))) == 1


def test_the_key_follows_macros_and_target():
    names = {Source.of("tbe/merge.cpp", {"A": a}).cache_name([target]) for a in (0, 1) for target in "xy"}
    assert len(names) == 4


def test_only_identifiers_reach_a_compiler():
    with pytest.raises(ValueError, match="must be a number, a dtype or a C identifier"):
        Source.of("tbe/merge.cpp", {"RULE": "my table"})


def test_a_kernel_that_does_not_compile_is_an_error(home):
    with pytest.raises(CompileError, match="INDEX"):
        cxx.load(Source.of("tbe/cache.cpp", {}))


def test_without_a_compiler_the_reference_runs_after_one_warning(home, monkeypatch):
    monkeypatch.setattr(cxx, "_compilers", list)
    monkeypatch.setattr(cpu, "load_kernel", cpu.load_kernel.__wrapped__)
    monkeypatch.setattr(dispatch, "_warned", set())
    with pytest.warns(RuntimeWarning, match="slow PyTorch reference on cpu.*install GCC") as caught:
        plain.check_lookup(plain.build([(9, 4)]), *plain.draw([9], 5, 3))
    assert len(caught) == 1
