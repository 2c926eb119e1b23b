"""A real sshd on loopback, for the tests of xdist's hosts.

The server and its client have their own keys and configuration in a temporary folder, and read nothing in
`~/.ssh` or `/etc/ssh`. A folder of tests gets the fixture by importing it in its `conftest.py`:

    from tests.plugin.sshd import sshd  # noqa: F401

A test then copies its project to the host:

    def test_it(pytester, sshd, tmp_path):
        shutil.copytree(pytester.path, tmp_path / "host")
        pytester.runpytest_subprocess("--dist=load", *sshd.tx(tmp_path / "host"))
"""

import os
import pwd
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import pytest

# A session starts with an empty environment. With these, the host runs Python as the tests do.
PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "PYTHONHASHSEED", "PYTHONDONTWRITEBYTECODE")
SERVER = """
ListenAddress 127.0.0.1:{port}
HostKey "{folder}/host_key"
PidFile none
AllowUsers {user}
AuthorizedKeysFile "{folder}/user_key.pub"
AuthenticationMethods publickey
PasswordAuthentication no
KbdInteractiveAuthentication no
UsePAM no
# The temporary folder lies below one in which everybody may write.
StrictModes no
PermitUserRC no
PermitTTY no
DisableForwarding yes
SetEnv {environment}
"""
CLIENT = """
HostName 127.0.0.1
Port {port}
User {user}
IdentityFile "{folder}/user_key"
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile "{folder}/known_hosts"
GlobalKnownHostsFile /dev/null
StrictHostKeyChecking yes
UpdateHostKeys no
BatchMode yes
"""
# Under root, sshd needs this folder, which only the system's service makes. It then gets a /run of its own.
PRIVILEGE_SEPARATION = "/run/sshd"
WITH_OWN_RUN = f'mount -t tmpfs tmpfs /run && mkdir -m 755 {PRIVILEGE_SEPARATION} && exec "$@"'


class Sshd(NamedTuple):
    config: Path  # This is the client's configuration, for `ssh -F`.

    def tx(self, chdir, workers=1):
        """Return pytest's words for a host that has the project in the folder `chdir`."""
        spec = f"ssh=127.0.0.1//ssh_config={self.config}//python={sys.executable}//chdir={chdir}"
        return [f"--tx={spec}"] * workers


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (program and shutil.which("ssh")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs openssh-server and openssh-client")
    folder = tmp_path_factory.mktemp("sshd")
    command = [program, "-D", "-e", "-f", str(folder / "sshd_config")]
    if os.getuid() == 0 and not os.path.isdir(PRIVILEGE_SEPARATION):
        command = ["unshare", "--mount", "sh", "-c", WITH_OWN_RUN, "sh", *command]
    # The system gives nobody else a port that is bound, and sshd can share it with this socket.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        _configure(folder, reserved.getsockname()[1])
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        try:
            _wait_until_it_listens(server, folder / "sshd.log")
            yield Sshd(folder / "ssh_config")
        finally:
            server.terminate()
            server.wait()


def _configure(folder, port):
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    (folder / "home").mkdir()
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    environment = " ".join(f'"{n}={value}"' for n, value in (variables | {"HOME": folder / "home"}).items())
    keys = {"folder": folder, "port": port, "user": pwd.getpwuid(os.getuid()).pw_name}
    (folder / "sshd_config").write_text(SERVER.format(environment=environment, **keys))
    (folder / "ssh_config").write_text(CLIENT.format(**keys))


def _wait_until_it_listens(server, log):
    """Read the server's output up to the line that says so. The rest goes to `log`."""
    lines = []
    for line in server.stderr:
        if line.startswith("Server listening on"):
            threading.Thread(target=_copy, args=(server.stderr, log), daemon=True).start()
            return
        lines.append(line)
    server.stderr.close()
    pytest.fail(f"sshd did not start:\n{''.join(lines)}")


def _copy(stream, log):
    with stream, log.open("w", buffering=1) as file:
        file.writelines(stream)
