import warnings

import pytest

from support import oracle


@pytest.fixture
def dcp():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield oracle("torch.distributed.checkpoint")
