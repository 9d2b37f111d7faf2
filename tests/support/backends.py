"""What the tests of backends share."""

import pytest

# For a part of the contract that takes seconds on Ray: that half runs only with the slow tests.
slow_on_ray = pytest.mark.parametrize(
    "make_backend",
    ["local", pytest.param("ray", marks=[pytest.mark.service, pytest.mark.full("backend")])],
    indirect=True,
)
