import textwrap

import pytest


class Installed:
    """A folder that counts as installed packages. All tests share it, and so a warm parent."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}

    def add(self, name, body=""):
        """The module's `preloaded()` says whether another process has imported it."""
        path = self.folder / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        head = "import os\nPID = os.getpid()\ndef preloaded(): return PID != os.getpid()\n"
        path.write_text(head + textwrap.dedent(body))


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    folder.mkdir()
    return Installed(folder)
