from tests.plugin.sshd import sshd  # noqa: F401
