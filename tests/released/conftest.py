import shutil

import pytest


@pytest.fixture
def copy(request, tmp_path, monkeypatch):
    """Work in a copy of the test module's `FILES`."""
    files = request.module.FILES
    monkeypatch.syspath_prepend(files.parents[2])  # for the reward
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
