"""Runs one class of CPython's own executor tests against Cluster: `python cpython_suite.py CLASS [TEST TO OMIT]...`"""

import os
import sys
import time
import unittest
from concurrent import futures

from test import test_concurrent_futures as suite

from jobmesh import Cluster
from jobmesh.cluster.errors import RemoteTraceback

run_python = suite.assert_python_ok


def run_python_with_cluster(flag, code):
    """These programs import the executor from `concurrent.futures` by name, and expect prints unmarked."""
    preamble = f"import sys, concurrent.futures as f, jobmesh; f.Cluster = jobmesh.Cluster; sys.path[:] = {sys.path}\n"
    status, out, err = run_python(flag, preamble + code)
    return status, out.removeprefix(b"[local] "), err


def meet(folder, count):
    """Returns when `count` workers have imported the suite."""
    assert suite.mul
    open(f"{folder}/{os.getpid()}", "w").close()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)


class WithCluster(suite.ExecutorMixin):
    executor_type = Cluster
    worker_count = 3


class WithContext(WithCluster):
    ctx = "spawn"


class Warm(WithCluster):
    """These tests race short calls against sleeps, which a worker's start must not decide on a loaded machine."""

    def setUp(self):
        super().setUp()
        os.mkdir(self.id())
        futures.wait([self.executor.submit(meet, self.id(), 3) for _ in range(3)])


if __name__ == "__main__":
    suite.assert_python_ok = run_python_with_cluster
    futures.process._RemoteTraceback = RemoteTraceback  # A test asks for the pool's private class.
    name, *omitted = sys.argv[1:]
    mixin = (
        Warm if name == "WaitTests" else WithContext if name.startswith(("Process", "ExecutorDead")) else WithCluster
    )
    cls = type(name, (getattr(suite, name), mixin, suite.BaseTestCase), {})
    Cluster().shutdown()  # The reactor's thread stays for good, and would count as the first test's leak.
    tests = unittest.defaultTestLoader.getTestCaseNames(cls)
    assert set(omitted) < set(tests)
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(cls(t) for t in tests if t not in omitted))
    sys.exit(not result.wasSuccessful())
