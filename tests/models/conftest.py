import pytest
from models.pool import close_pools


@pytest.fixture(scope="package", autouse=True)
def _pools():
    yield
    close_pools()
