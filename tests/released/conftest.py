import pytest

from tests.released.data import unpack


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))
