import pytest

from tests.sandbox.surroundings import User


@pytest.fixture
def user(tmp_path, monkeypatch):
    user = User(tmp_path)
    monkeypatch.chdir(user.project)
    return user
