from itertools import count

import pytest

pytest.register_assert_rewrite("tests.engine.calls")

_numbers = count()


@pytest.fixture
def name(sdk):
    """A free name for a collection or table, which is dropped after the test."""
    free = f"engine_{next(_numbers)}"
    yield free
    sdk.drop_collection(free)
