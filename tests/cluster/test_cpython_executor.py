import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, missing

SUITE = "/usr/lib/python3.11/test"
# Each class, with those of its tests that are tied to the standard pool.
CLASSES = {
    "InitializerMixin": [],
    "FailingInitializerMixin": [],
    "ExecutorShutdownTest": [],
    "WaitTests": [],
    "AsCompletedTests": [],
    "ProcessPoolExecutorTest": [  # which holds ExecutorTest. These read the pool's table of processes, or its context.
        "test_idle_process_reuse_multiple",
        "test_idle_process_reuse_one",
        "test_killed_child",
        "test_max_tasks_per_child",
        "test_max_tasks_per_child_defaults_to_spawn_context",
        "test_saturation",
    ],
    "ExecutorDeadlockTest": [
        # These want the pool to break over one value. Here its future gets the error, and the rest goes on.
        "test_error_at_task_unpickle",
        "test_exit_at_task_unpickle",
        "test_error_during_result_unpickle_in_result_handler",
        "test_exit_during_result_unpickle_in_result_handler",
        # This joins the pool's manager thread.
        "test_shutdown_deadlock_pickle",
    ],
}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Debian's suite is that of Python 3.11")
@pytest.mark.parametrize("name", CLASSES)
def test_cpython_class(name, tmp_path):
    if not os.path.exists(f"{SUITE}/test_concurrent_futures.py"):
        missing("libpython3.11-testsuite")
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "test").symlink_to(SUITE)
    done = subprocess.run(
        [sys.executable, ROOT / "tests/cluster/cpython_suite.py", name, *CLASSES[name]],
        env={**os.environ, "PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " ... ok" in done.stderr, done.stderr
