"""The disk cache of compiled kernels.

An entry is a binary followed by its SHA-256, so one that was cut short is seen and rebuilt. Loaders ignore the
trailing bytes. Entries appear by rename, and a lock lets one of many processes compile while the others wait.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from opspack.runtime.sources import CompilerMissingError

if sys.platform != "win32":
    import fcntl

_DIGEST_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".bin"
_SETTING = "OPSPACK_CACHE_DIR to a directory that only you can write to"


def directory() -> Path:
    """Where entries are kept. It may not exist yet."""
    if chosen := os.environ.get("OPSPACK_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "opspack"


def private_directory() -> Path:
    """`directory()`, made if need be. An `OSError` says why it cannot be used."""
    home = directory()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(home):
        raise PermissionError("other users can write to it")
    return home


def usage() -> tuple[int, int]:
    """The number of entries and their bytes."""
    sizes = [entry.stat().st_size for entry in _entries(directory(), "*")]
    return len(sizes), sum(sizes)


def shipped(name: str, missing: CompilerMissingError) -> Path:
    """Where no compiler can serve, an entry by any compiler does, so that a cache can be filled ahead and shipped."""
    for entry in _entries(directory(), f"{name}-*"):
        if _is_whole(entry):
            return entry
    raise missing


def fetch(name: str, compiler: Callable[[], str], build: Callable[[], bytes]) -> Path:
    """The entry for `name`, made by `build` if there is none.

    `compiler` names the compiler, which is part of the key. Either function may raise `CompilerMissingError`.
    """
    try:
        file = f"{name}-{hashlib.sha256(compiler().encode()).hexdigest()[:12]}{_SUFFIX}"
        return _fill_somewhere(file, functools.cache(build))
    except CompilerMissingError as missing:
        return shipped(name, missing)


def _fill_somewhere(file: str, build: Callable[[], bytes]) -> Path:
    try:
        return _fill(private_directory() / file, build)
    except OSError as error:
        problem = f"{directory()} ({error.strerror or error})"
    try:
        entry = _fill(_stand_in(directory(), os.getpid()) / file, build)
    except OSError as error:
        raise CompilerMissingError(
            f"kernels cannot be kept in {problem}, nor in a temporary directory ({error.strerror or error}); "
            f"set {_SETTING}"
        ) from error
    _warn_of_stand_in(problem)
    return entry


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock only saves work, so Windows and file systems without locks go without. The rename is still safe."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("ab"))
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing would not do, after a fork.
        yield


def _fill(entry: Path, build: Callable[[], bytes]) -> Path:
    if _is_whole(entry):
        return entry
    with _locked(entry.with_suffix(".lock")):
        if not _is_whole(entry):
            binary = build()
            with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
                draft = Path(folder) / "draft"
                draft.write_bytes(binary + hashlib.sha256(binary).digest())
                draft.chmod(0o644)
                draft.replace(entry)
    return entry


def _entries(home: Path, pattern: str) -> list[Path]:
    try:
        return sorted(home.glob(pattern + _SUFFIX)) if _is_private(home) else []
    except OSError:
        return []


def _is_whole(entry: Path) -> bool:
    try:
        data = entry.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def _is_private(home: Path) -> bool:
    """Entries are code that we run, so only this user and root may be able to put them there."""
    if not hasattr(os, "geteuid"):
        return True
    status = home.stat()
    shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid())
    return status.st_uid in (0, os.geteuid()) and not shared


@functools.cache
def _warn_of_stand_in(problem: str) -> None:
    message = f"opspack cannot keep kernels in {problem}, so each process compiles them again. Set {_SETTING}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _stand_in(home: Path, pid: int) -> Path:
    temporary = Path(tempfile.mkdtemp(prefix="opspack-"))
    atexit.register(lambda: shutil.rmtree(temporary, ignore_errors=True) if os.getpid() == pid else None)
    return temporary
