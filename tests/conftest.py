import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_environment(tmp_path, monkeypatch):
    """Keeps every test, and each process it starts, on loopback and out of the user's own files."""
    for name in [name for name in os.environ if name.startswith("GOSSIPFL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GOSSIPFL_INTERFACE", "lo")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
