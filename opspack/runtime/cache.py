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
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import filelock

from opspack.runtime.sources import CompilerMissingError

_DIGEST_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".bin"


def directory() -> Path:
    """Where entries are kept. It may not exist yet."""
    if chosen := os.environ.get("OPSPACK_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "opspack"


def usage() -> tuple[int, int]:
    """The number of entries and their bytes."""
    sizes = [entry.stat().st_size for entry in _entries(directory(), "*")]
    return len(sizes), sum(sizes)


def fetch(name: str, compiler: Callable[[], str], build: Callable[[], bytes]) -> Path:
    """The entry for `name`, made by `build` if there is none.

    `compiler` names the compiler, which is part of the key. Where it raises `CompilerMissingError`, an entry by any
    compiler serves, so that a cache can be filled ahead and shipped.
    """
    try:
        file = f"{name}-{hashlib.sha256(compiler().encode()).hexdigest()[:12]}{_SUFFIX}"
    except CompilerMissingError:
        for entry in _entries(directory(), f"{name}-*"):
            if _is_whole(entry):
                return entry
        raise
    home = directory()
    build = functools.cache(build)
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(home):
            raise PermissionError("other users can write to it")
        return _fill(home / file, build)
    except OSError as error:
        return _fill(_stand_in(home, error.strerror or str(error), os.getpid()) / file, build)


def _fill(entry: Path, build: Callable[[], bytes]) -> Path:
    if _is_whole(entry):
        return entry
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(NotImplementedError):  # No locks on this file system: the rename is still safe.
            stack.enter_context(filelock.FileLock(entry.with_suffix(".lock")))
        if not _is_whole(entry):
            binary = build()
            draft = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=entry.parent))) / "draft"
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
def _stand_in(home: Path, reason: str, pid: int) -> Path:
    warnings.warn(
        f"opspack cannot keep kernels in {home} ({reason}), so each process compiles them again. "
        "Set OPSPACK_CACHE_DIR to a directory that only you can write to.",
        RuntimeWarning,
        stacklevel=2,
    )
    temporary = Path(tempfile.mkdtemp(prefix="opspack-"))
    atexit.register(lambda: shutil.rmtree(temporary, ignore_errors=True) if os.getpid() == pid else None)
    return temporary
