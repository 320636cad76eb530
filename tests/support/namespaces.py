"""Lets an ordinary user run the tests that mount file systems or make networks."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import missing, needs

_ENTER = ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c"]
_FURNISH = 'mount -t tmpfs none /run && PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"'


def as_root(test):
    """For any other user, the test runs in a pytest of its own, as the root of a user namespace."""
    if os.geteuid() == 0:
        return test

    def in_a_user_namespace(request, tmp_path):
        needs("unshare", "ip")
        probe = subprocess.run([*_ENTER, _FURNISH, "sh", "true"], capture_output=True, text=True)
        if probe.returncode:
            missing(f"root, or user namespaces ({probe.stderr.strip()})")
        command = [sys.executable, "-m", "pytest", "-qsrs", "-pno:cacheprovider", f"--basetemp={tmp_path}/t"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        done = subprocess.run(
            [*_ENTER, _FURNISH, "sh", *command, f"{request.path}::{test.__name__}"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        assert done.returncode == 0
        if skips := [line for line in done.stdout.splitlines() if line.startswith("SKIPPED")]:
            pytest.skip(skips[0].partition(": ")[2])

    return in_a_user_namespace
