"""Namespaces, which keep the peers off the network and leave none of their processes behind."""

import os
import socket

NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "PARSL_TRACKING": "false", "DO_NOT_TRACK": "1"}
# Not mapped to root, since sshd would then try to change user.
_AS_ONESELF = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
_LOOPBACK = ["--net", "sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"', "sh"]
_OWN_PIDS = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--kill-child", "--mount-proc"]
# Put before a command. It gets its own ports, and sees only its own processes, which the kernel kills when it ends.
# The shell stays as process 1, to reap orphans.
CONTAINED = [*_OWN_PIDS, *_LOOPBACK, "sh", "-c", '"$@"; exit', "sh"]


def exec_on_loopback(command):
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    os.execvpe("unshare", ["unshare", *_AS_ONESELF, *_LOOPBACK, *command], env | NO_TELEMETRY)


def require_loopback_only():
    """Some kernels give each new namespace idle tunnel devices, so this looks for routes and not for devices."""
    with open("/proc/net/route") as ipv4:
        devices = {line.split()[0] for line in list(ipv4)[1:]}
    if socket.has_ipv6 and os.path.exists("/proc/net/ipv6_route"):
        with open("/proc/net/ipv6_route") as ipv6:
            devices |= {line.split()[-1] for line in ipv6}
    if devices - {"lo"}:
        raise RuntimeError("this network has more than loopback: start benchmarks with `python -m benchmarks`")
