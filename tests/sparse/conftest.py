import pytest

from tests.jagged.conftest import guarded  # noqa: F401


@pytest.fixture
def backend(backend, guarded):  # noqa: F811
    """Outputs start poisoned, and a write beside one fails the test."""
    return backend
