"""Hosts in network namespaces, whose links can be cut and slowed."""

import os
import subprocess

from tests.support.processes import missing

HUB = "hub"


class Network:
    """The hub's namespace holds a bridge, and each host's is plugged into it."""

    def __init__(self, hosts):
        self.addresses = {HUB: "10.77.0.1", **{host: f"10.77.0.{number}" for number, host in enumerate(hosts, 11)}}
        self._prefix = f"jobmesh{os.getpid()}"
        self._hosts, self._made = hosts, []

    def inside(self, host):
        return ["ip", "netns", "exec", f"{self._prefix}-{host}"]

    def _run(self, host, script):
        subprocess.run([*self.inside(host), "sh", "-ec", script], check=True)

    def build(self):
        for host in self.addresses:
            if subprocess.run(["ip", "netns", "add", f"{self._prefix}-{host}"], capture_output=True).returncode:
                missing("the right to make network namespaces")
            self._made.append(host)
        self._run(HUB, f"ip link add br0 type bridge; ip addr add {self.addresses[HUB]}/24 dev br0")
        self._run(HUB, "ip link set br0 up; ip link set lo up")
        for host in self._hosts:
            plug = f"ip link add {host} type veth peer name eth0 netns {self._prefix}-{host}"
            self._run(HUB, f"{plug}; ip link set {host} master br0 up")
            self._run(host, f"ip addr add {self.addresses[host]}/24 dev eth0; ip link set eth0 up")

    def partition(self, host, hooks):
        chains = "".join(f"chain {hook} {{ type filter hook {hook} priority 0; policy drop; }};" for hook in hooks)
        self._run(host, f"nft 'table ip cut {{ {chains} }}'")

    def heal(self, host):
        self._run(host, "nft flush ruleset")

    def throttle(self, host, rate):
        """Both ways. None ends it."""
        verb, shape = ("add", f"tbf rate {rate} burst 4kb latency 1s") if rate else ("del", "")
        self._run(host, f"tc qdisc {verb} dev eth0 root {shape}")
        self._run(HUB, f"tc qdisc {verb} dev {host} root {shape}")

    def remove(self):
        for host in self._made:
            subprocess.run(["ip", "netns", "delete", f"{self._prefix}-{host}"], check=True)
