"""Runs launchers without their plans."""

import contextlib

import pytest

from opspack.runtime.plans import runner


@contextlib.contextmanager
def directly():
    """As on a machine with no C++ compiler. Use it around anything that replaces a backend or a kernel for a while."""
    runner.load()  # Or loading it would undo this.
    with pytest.MonkeyPatch.context() as patch:
        for name in "run", "run_eagerly":
            patch.setattr(runner, name, runner.unavailable)
        yield
