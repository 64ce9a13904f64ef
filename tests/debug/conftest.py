import pytest

import allocator


@pytest.fixture
def debugged(clean_device, expandable):
    """No test may end with damage that it has not seen."""
    yield allocator.install(debug=True, expandable=expandable)
    allocator.verify()
