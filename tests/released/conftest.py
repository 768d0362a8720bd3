import pytest

from tests.released import archive


@pytest.fixture
def released(tmp_path, workbench_home, monkeypatch):
    """A fresh copy of what the first release wrote, whose home is WORKBENCH_HOME."""
    root = archive.unpack(tmp_path.resolve() / "released")
    monkeypatch.setenv("WORKBENCH_HOME", str(root / "home"))
    return root
