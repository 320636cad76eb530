"""Real sshds on loopback, whose python3 has no packages."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import MARK, command_line, free_port, marked_processes, needs, wait_until


class Host:
    """`name` reaches it from `Sshd.ssh`, and `spelling` from anywhere. Logins start in `home`."""

    def __init__(self, site, name, home, env, settings):
        self.name, self.home = name, home
        self.spelling = f"ssh -F {site.config} {name}"
        self.log = site.folder / f"{name}.log"
        self._config = site.folder / f"{name}.conf"
        variables = {"HOME": home, "PATH": "/usr/bin:/bin", "XDG_CACHE_HOME": site.cache, "SSH_HOST": name, **env}
        variables.setdefault("SHELL", "/bin/bash")
        variables[MARK] = self._mark = site.mark
        self._settings = (
            f"{settings}\nHostKey {site.keys}/host\nAuthorizedKeysFile {site.keys}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            "MaxStartups 100\nMaxSessions 100\n"
            f"SetEnv {' '.join(f'{key}={value}' for key, value in variables.items())}\n"
            'ForceCommand cd && exec /bin/bash -c "$SSH_ORIGINAL_COMMAND"\n'  # whatever shell the account has
        )
        while not self._listens():  # Another test may take a port between its choice and its use.
            assert "Address already in use" in self.log.read_text(), self.log.read_text()

    def _listens(self):
        self.port = free_port()
        self._config.write_text(f"ListenAddress 127.0.0.1:{self.port}\n{self._settings}")
        sshd = shutil.which("sshd", path="/usr/sbin:/sbin:" + os.environ["PATH"])
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen([sshd, "-D", "-e", "-f", self._config], stderr=log)
        wait_until(lambda: self.process.poll() is not None or "Server listening" in self.log.read_text())
        return self.process.poll() is None

    @property
    def logins(self):
        return self.log.read_text().count("Accepted publickey")

    def agents(self):
        """The pids of the agents that run here."""
        found = []
        for pid in marked_processes(self._mark):
            try:
                here = f"\0SSH_HOST={self.name}\0".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
                if here and command_line(pid).endswith(" jobmesh-agent ") and os.readlink(f"/proc/{pid}/cwd") == "/":
                    found.append(pid)
            except OSError:
                pass
        return found


class Sshd:
    """Starts hosts. `ssh` is a command that reaches each by its name, and `bin` holds an `ssh` that does."""

    def __init__(self, folder, keys, cache):
        self.folder, self.keys, self.cache = folder, keys, cache
        self.config = folder / "ssh_config"
        self.ssh = f"ssh -F {self.config}"
        self.bin = folder / "bin"
        self.bin.mkdir()
        (self.bin / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.config} "$@"\n')
        (self.bin / "ssh").chmod(0o755)
        self.hosts, self._ports = {}, {}
        self.mark = os.environ.get(MARK) or folder.as_posix()
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            self.route("*", closed.getsockname()[1])

    def host(self, name="host1", home=None, settings="", **env):
        """Hosts share no files unless they are given one `home`, or a path is absolute. `settings` are sshd's."""
        home = Path(home or self.folder / name)
        home.mkdir(exist_ok=True)
        host = self.hosts[name] = Host(self, name, home, env, settings)
        self.route(name, host.port)
        return host

    def route(self, name, port):
        """Sends logins to `name` to that port, which may be a proxy's. Every name leads to loopback."""
        self._ports[name] = port
        self.config.write_text(
            "".join(f"Host {name}\n  Port {port}\n" for name, port in reversed(self._ports.items()))
            + f"Host *\n  HostName 127.0.0.1\n  IdentityFile {self.keys}/user\n  IdentitiesOnly yes\n"
            f"  IdentityAgent none\n  HostKeyAlias test\n  UserKnownHostsFile {self.keys}/known_hosts\n"
        )

    def stop(self):
        for host in self.hosts.values():
            host.process.terminate()
            host.process.wait()


def make_keys(folder):
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known_hosts").write_text("test " + (folder / "host.pub").read_text())
    return folder


@pytest.fixture
def sshd(home, tmp_path_factory, monkeypatch):
    """Also puts an `ssh` on the PATH that knows the hosts, so that `-S host1` is enough."""
    needs("ssh", "sshd", "/usr/bin/python3")
    # One cache for all tests and workers: a bundle's first start compiles it.
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "ssh-cache"
    folder = tmp_path_factory.mktemp("sshd")
    site = Sshd(folder, make_keys(folder), cache)
    monkeypatch.setenv("PATH", f"{site.bin}:{os.environ['PATH']}")
    yield site
    site.stop()
