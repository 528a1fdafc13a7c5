import pytest


@pytest.fixture(autouse=True)
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMINGO_DATA_INDEXES", str(tmp_path / "indexes"))
    return tmp_path / "indexes"
