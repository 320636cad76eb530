"""Nodes that are reached with the system's ssh: one connection to each, and nothing to install there.

`agent/ssh_bootstrap.py` is the other half. The agent that it starts outlives the connection, and a later login
finds it again by a key made from this controller's identity.
"""

import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from twisted.internet.protocol import Protocol
from twisted.python.failure import Failure

from jobmesh.controller.nodes.connectors import Connector, NodeContext
from jobmesh.controller.nodes.ssh.bundle import bundle
from jobmesh.controller.nodes.ssh.command import SshCommand
from jobmesh.controller.settings import NodeSpec
from jobmesh.protocols.heartbeats import MOST_PATIENCE_SECONDS
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.transport import DescriptorTransport, start_plain
from jobmesh.protocols.system import logind

LOGIN_SECONDS = 20
LEAST_LOGIN_SECONDS = 4  # on a redial, where a login that hangs would use up the node's patience
INSTALL_SECONDS = 180
MOST_REST_SECONDS = 60.0  # between logins to a host that has been away for long
LEAST_REFUSED_SECONDS, MOST_REFUSED_SECONDS = 10.0, 300.0  # By default fail2ban bans at five refusals in ten minutes.
EXIT_SECONDS = 0.5
_KEPT_BYTES = 4096
_REFUSALS = ("Permission denied", "Host key verification failed", "Too many authentication failures")
# Any Python 3 can read this far.
_VERSION_CHECK = """
if sys.version_info < (3, 10):
    sys.exit("its python3 is %d.%d, and the agent needs 3.10 or later" % sys.version_info[:2])
"""


class _Tail(Protocol):
    """The end of what a process has printed."""

    def __init__(self, grew: Callable[[], object], closed: Callable[[], object]) -> None:
        self.data = b""
        self.open = True
        self._grew, self._closed = grew, closed

    def dataReceived(self, data: bytes) -> None:
        self.data = self.data[-_KEPT_BYTES:] + data
        self._grew()

    def connectionLost(self, reason: Failure) -> None:  # type: ignore[override]
        self.open = False
        self._closed()

    def last_lines(self) -> str:
        lines = [line.strip() for line in self.data.decode(errors="replace").splitlines()]
        # Each jump host on the way repeats what the one behind it has said.
        text = " ".join([line for line in dict.fromkeys(lines) if line][-3:])[-500:]
        return "".join(character if character.isprintable() else " " for character in text)


class _Run(NamedTuple):
    process: "subprocess.Popen[bytes]"
    connection: socket.socket
    script: bytes  # for it to be sent
    mark: bytes  # that begins the script's lines, among whatever else the login prints


def _run_ssh(command: SshCommand, key: str, unshared: bool) -> _Run:
    mark = b"jobmesh-%s:" % os.urandom(8).hex().encode()
    script = f"{_VERSION_CHECK}exec({bundle().bootstrap!r})\nmain({mark!r}, {key!r}, {bundle().digest!r})\n".encode()
    # Spelt so that every login shell reads it alike. The last word is for whoever runs `ps` there.
    remote = f"python3 -I -S -c 'import sys; exec(sys.stdin.buffer.read({len(script)}))' jobmesh-agent"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        return _Run(command.start(remote, unshared, theirs.fileno()), ours.dup(), script, mark)


class Login:
    """One run of ssh. It puts the link on its connection, or ends the link with what ssh has printed."""

    def __init__(
        self, context: NodeContext, run: _Run, link: Link, seconds: float, on_mortal: Callable[[], object]
    ) -> None:
        """`on_mortal` is called if the host would kill the agent at the end of the login."""
        self._reactor = reactor = context.reactor
        self._thread, self._link, self._on_mortal = context.thread, link, on_mortal
        self._process, self._mark = run.process, run.mark
        self.began = reactor.seconds()
        self.seconds: float | None = None  # that it took to be ready
        self.timed_out = False
        self._pending = True
        self._stdout = _Tail(self._heard, self._closed)
        self._wire = DescriptorTransport(reactor, self._stdout, run.connection.detach())
        assert self._process.stderr is not None
        with self._process.stderr as stderr:
            self._stderr = _Tail(lambda: None, self._closed)
            self._stderr_wire = DescriptorTransport(reactor, self._stderr, os.dup(stderr.fileno()))
        self._timer = reactor.callLater(0, self._count_down, seconds, seconds)
        link.on_end.append(lambda _: self._hang_up())
        self._stderr_wire.start()
        self._wire.start()
        self._wire.write(run.script)

    def _count_down(self, left: float, seconds: float) -> None:
        # In steps, so that a stall of this process does not pass for the host's silence.
        if left > 0:
            self._timer = self._reactor.callLater(min(left, 1.0), self._count_down, left - 1, seconds)
        else:
            self.timed_out = True
            self._fail(f"no answer in {seconds:.0f} s")

    def _set_timer(self, delay: float, call: Callable[[], object]) -> None:
        if self._timer.active():
            self._timer.cancel()
        self._timer = self._reactor.callLater(delay, call)

    def _heard(self) -> None:
        if self._mark + b"ready\n" in self._stdout.data:
            self.seconds = self._reactor.seconds() - self.began
            if self._mark + b"mortal\n" in self._stdout.data:
                self._on_mortal()
            connection = os.dup(self._wire.fileno())
            self._settle()
            start_plain(self._reactor, self._link, connection)
        elif self._mark + b"bundle\n" in self._stdout.data:
            self._stdout.data = b""
            self._set_timer(0, partial(self._count_down, INSTALL_SECONDS, INSTALL_SECONDS))
            self._thread.run(bundle().archive, self._send_bundle)

    def _send_bundle(self, archive: bytes) -> None:
        self._wire.write(len(archive).to_bytes(8, "big") + archive)

    def _closed(self) -> None:
        if self._pending and not self._stdout.open:
            # A master connection that stays in the background may hold stderr open for good.
            self._set_timer(EXIT_SECONDS if self._stderr.open else 0, partial(self._fail, ""))

    def _fail(self, cause: str) -> None:
        words = self._stderr.last_lines() or self._stdout.last_lines()
        if cause:
            words = f"{cause}; the last that it said was: {words}" if words else cause
        elif "python3" in words and "not found" in words:
            words += " (the host needs python3, 3.10 or later, on the PATH of a command that ssh runs)"
        elif any(refusal in words for refusal in _REFUSALS):
            words += " (ssh cannot ask you anything here: log in once by hand, and use a key or ssh-agent)"
        elif "command-line and remote command" in words:
            words += " (your ssh configuration sets one: add --ssh 'ssh -o RemoteCommand=none')"
        self._link.reason = words or "the connection ended without a word"
        if "connection refused" in words.lower():  # ssh's exit status is the same for all its failures.
            self._link.cause = "connection refused"
        self.give_up()

    def _settle(self) -> None:
        self._pending = False
        self._wire.abortConnection()
        if self._timer.active():
            self._timer.cancel()

    def give_up(self) -> None:
        """Does nothing once the link is on the connection."""
        if self._pending:
            self._settle()
            self._link.ended()

    def _hang_up(self) -> None:
        self._stderr_wire.abortConnection()
        self._signal(signal.SIGTERM)
        self._reactor.callLater(EXIT_SECONDS, self.collect, 0)

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group that has exited
                os.killpg(self._process.pid, number)

    def collect(self, seconds: float) -> None:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._signal(signal.SIGKILL)
            self._process.wait()


class SshConnector(Connector):
    def __init__(self, context: NodeContext, spec: NodeSpec) -> None:
        self._command = SshCommand(spec.spelling, context.settings.ssh)
        super().__init__(context, spec, self._command.destination.rpartition("@")[2])
        self._login: Login | None = None
        self._login_seconds: float = LOGIN_SECONDS
        self._last_linked = -MOST_PATIENCE_SECONDS - 1.0
        self._redialler.longest_pause = 2.0
        # A master connection (ControlPersist) may be the very one that has frozen, or the only way in.
        self._unshared = self._needs_master = False
        bundle()

    def connect(self, link: Link) -> None:
        def started(run: _Run) -> None:
            self._login = Login(self.context, run, link, self._login_seconds, self._warn_of_logout)
            if self.is_stopped:
                self._login.give_up()

        link.on_end.insert(0, self._pace_redials)
        self._prepare(link, partial(_run_ssh, self._command, self.key[:32], self._unshared), started)

    def _warn_of_logout(self) -> None:
        if not self.source.warning:
            warning = (
                f"the tasks on {self.source.name} will be killed if its ssh connection ends: there {logind.CAUSE}. "
                "To be safe from that, run an agent there as a systemd unit"
            )
            self.context.core.warn(self.source, warning)

    def _pace_redials(self, link: Link) -> None:
        """Redials briskly while that can save the node's work. Many failed logins get an address banned."""
        login, now = self._login, self.context.reactor.seconds()
        if login is not None and login.seconds is not None and link.listener is not None:
            self._last_linked, self._needs_master = now, False
            self._redialler.extra_pause = 0.0
            self._login_seconds = min(LOGIN_SECONDS, max(LEAST_LOGIN_SECONDS, 3 * login.seconds))
            self._unshared |= self._command.is_openssh and link.silent_beats > 1
            return
        if login is not None and login.timed_out:
            self._login_seconds = min(LOGIN_SECONDS, self._login_seconds * 1.5)
            self._unshared = self._command.is_openssh and not self._needs_master
        pause = self._redialler.extra_pause
        refused = any(words in link.reason for words in _REFUSALS)
        if refused and self._unshared:
            self._unshared, self._needs_master = False, True
        elif refused:
            self._redialler.extra_pause = min(MOST_REFUSED_SECONDS, max(LEAST_REFUSED_SECONDS, pause * 6))
        elif not self.source.greeted or now - self._last_linked > MOST_PATIENCE_SECONDS:
            self._redialler.extra_pause = min(MOST_REST_SECONDS, pause * 2 or 0.5)

    def stop(self) -> None:
        super().stop()
        if self._login is not None:
            self._login.give_up()

    def wait_until_gone(self) -> None:
        if self._login is not None:
            self._login.collect(EXIT_SECONDS)
