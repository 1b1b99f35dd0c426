import pytest

import distgemm as dg
from tests.faults.jobs import LIMIT, staffed
from tests.support import BACKEND


@pytest.fixture(scope="module")
def own_engine():
    with dg.Engine(backend=BACKEND, workers=2, memory_limit=LIMIT, silence_seconds=5) as engine:
        yield engine


@pytest.fixture
def mortal(own_engine):
    """An engine whose two workers a test may kill. Their nannies replace them."""
    staffed(own_engine)
    return own_engine


@pytest.fixture
def small(limited):
    """On the suite's workers, with so little memory that a task has several steps."""
    return limited(memory_limit=LIMIT)
