"""Where things are: the user's home for jobmesh, and the ways to spell a port."""

import os
import re
import socket
import stat
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.quantities import parse_integer

AGENT_PORT = 7811
CONTROLLER_PORT = 7810
_T = TypeVar("_T")


def home() -> str:
    """`~` is filled in, since a quoted value and systemd's `Environment=` leave it."""
    state = os.environ.get("XDG_STATE_HOME", "")
    default = os.path.join(state if os.path.isabs(state) else "~/.local/state", "jobmesh")
    return os.path.abspath(os.path.expanduser(os.environ.get("JOBMESH_HOME") or default))


def make_home(path: str) -> None:
    with error_context(f"cannot use {path} as JOBMESH_HOME", OSError):
        os.makedirs(path, mode=0o700, exist_ok=True)
        status = os.stat(path)
        if status.st_mode & stat.S_ISVTX or status.st_uid != os.geteuid():
            raise OSError(0, "it is not a folder of your own")
        if status.st_mode & 0o077:
            os.chmod(path, 0o700)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host or '*'}:{self.port}"


def parse_address(text: str, default_port: int) -> Address:
    """Reads `host`, `host:port` or `[v6]:port`."""
    match = re.fullmatch(r"(?:\[([^][]+)\]|([^][:]+))(?::([^:]*))?", text.strip())
    if not (match and _is_host(host := match[1] or match[2])):
        raise JobmeshError(f"{text!r} is not an address: write HOST, HOST:PORT or [IPV6]:PORT")
    return Address(host, default_port if match[3] is None else _port(match[3], text))


def parse_listen(text: str) -> Address:
    """Reads Twisted's way to name a TCP port: `tcp:7811:interface=127.0.0.1`, or the port alone."""
    description, named, interface = text.strip().partition(":interface=")
    kind, _, port = description.lower().rpartition(":")
    host = interface.replace("\\", "").strip("[]")
    # An empty interface is likelier an unset variable than a wish to listen on all of them.
    if kind not in ("", "tcp", "tcp6") or (named and not _is_host(host)):
        raise JobmeshError(f"cannot listen on {text!r}: write tcp:PORT or tcp:PORT:interface=ADDRESS")
    return Address(host or ("::" if kind == "tcp6" else ""), _port(port.removeprefix("port="), text))


def _is_host(text: str) -> bool:
    """The resolver raises no OSError, but others, for a name that IDNA cannot encode."""
    try:
        return bool(re.fullmatch(r"[\w.:%-]{1,255}", text) and text.encode("idna"))
    except UnicodeError:
        return False


def parse_port(text: str) -> int:
    return _port(text.strip(), text)


def _port(port: str, text: str) -> int:
    return parse_integer(port, f"{text!r} has no valid port: it must be a number below 65536", most=65535)


def at_unix_socket(path: str, use: Callable[[str], _T]) -> _T:
    """Calls `use` with a name for `path` that fits the hundred bytes of a socket's address."""
    if len(os.fsencode(path)) < 100:
        return use(path)
    if not os.path.isdir("/proc/self/fd"):
        raise JobmeshError(f"{path} is too long a name for a socket: set JOBMESH_HOME to a shorter path")
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        return use(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)


def connect_unix(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(1.0)
        at_unix_socket(path, connection.connect)
    except OSError:
        connection.close()
        raise
    return connection


def listen_unix(path: str) -> socket.socket:
    """The caller makes sure that nothing else serves `path`, and that its folder is private."""
    if os.path.lexists(path):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    at_unix_socket(path, listener.bind)
    listener.listen(128)
    return listener


def listen_tcp(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise JobmeshError(f"cannot listen on {address}: {cause}") from None
