import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each change of encoder collects garbage, which would look through all that earlier tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()
