"""A shared disk on which `flock` succeeds and reaches no other host. Two FUSE mounts of one folder behave so."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from jobmesh import Cluster, JobmeshError
from jobmesh.recipes import Pipeline, run_recipe
from tests.support.builds import make, mariofile, read, tree, write
from tests.support.namespaces import as_root
from tests.support.processes import kill, lines, missing, needs, start_jobmesh, wait_until


@pytest.fixture
def mounts(tmp_path):
    """`a` and `b` both show `disk`."""
    needs("bindfs", "flock")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        missing("FUSE")
    for name in ("disk", "a", "b"):
        os.mkdir(name)
    servers = [subprocess.Popen(["bindfs", "-f", "--no-allow-other", "disk", name]) for name in "ab"]
    try:
        wait_until(lambda: os.path.ismount("a") and os.path.ismount("b"))
        subprocess.run(["flock", "a/lock", "flock", "--nonblock", "b/lock", "rm", "disk/lock"], check=True)
        yield tmp_path / "a", tmp_path / "b"
    finally:
        for server in servers:
            server.terminate()
            server.wait()


def gated(name):
    """Notes its start, and waits to be let through."""
    return f"echo $$ >> ../{name}; until [ -e ../{name}.go ]; do sleep 0.02; done"


@as_root
@pytest.mark.parametrize(("first", "second"), [("in/x", "in/x"), ("in", "in/x"), ("in/x", "in")])
def test_a_copy_stays_while_another_host_uses_it(mounts, first, second):
    write({"in/x": "text"})
    with Cluster(slots=2) as cluster:
        maker = cluster.spawn(gated("maker"), cwd=mounts[0], inputs=first)
        wait_until(lambda: lines("maker"))
        user = cluster.spawn(f"{gated('user')}; cat in/x", cwd=mounts[1], inputs=second)
        wait_until(lambda: lines("user"))
        write({"maker.go": ""})
        assert maker.wait() == 0
        write({"user.go": ""})
        assert user.result().stdout == b"text"
    assert tree("disk") == {}


@as_root
@pytest.mark.parametrize(("name", "size"), [("in", 4), ("in", 300_000), ("in/x", 4)])
def test_hosts_that_come_and_go_always_find_their_input(mounts, name, size):
    write({name: "t" * size})
    with Cluster(slots=3) as cluster:
        processes = [cluster.spawn(f"wc -c < {name}", cwd=mounts[n % 2], inputs="in") for n in range(100)]
        results = [process.result() for process in processes]
    assert {(result.stdout, result.reason) for result in results} == {(b"%d\n" % size, "")}


@as_root
def test_a_task_that_moves_to_another_host_clears_up_for_both(mesh, mounts):
    write({"in": "text"})
    as_on_b = ["unshare", "--mount", "sh", "-c", 'mount --bind b a && exec "$@"', "sh"]
    agents = {"a": mesh.agent("a", slots=1), "b": mesh.agent("b", slots=1, prefix=as_on_b)}
    with Cluster(",".join(agent.url for agent in agents.values())) as cluster:
        process = cluster.spawn(f"echo $JOBMESH_NODE >> ../nodes; {gated('task')}; cat in", cwd=mounts[0], inputs="in")
        agents[wait_until(lambda: lines("nodes"))[0]].kill()
        wait_until(lambda: len(lines("nodes")) == 2)
        write({"task.go": ""})
        assert process.result().stdout == b"text"
    assert os.listdir("disk") == []


@pytest.fixture
def slow_build(mounts):
    mariofile(f"out:\n    echo start >> out; {gated('task')}; echo end >> out\n", "disk/mario.ini")


def started(*arguments):
    build = start_jobmesh("make", *arguments, cwd="a")
    wait_until(lambda: lines("task"))
    return build


@as_root
@pytest.mark.parametrize("has_client", [True, False])
def test_a_build_waits_for_one_on_another_host(slow_build, has_client):
    first = started(*([] if has_client else ["--port", "1"]))
    if not has_client:
        first.kill()
    with open("told", "w") as told:
        second = start_jobmesh("make", "--local-scheduler", cwd="b", stderr=told)
    try:
        wait_until(lambda: len(lines("task")) > 1 or "waiting for the build" in read("told"))
    finally:
        write({"task.go": ""})
        first.communicate()
    assert second.wait() == 0 and "nothing to do" in read("told")
    assert (read("disk/out"), len(lines("task"))) == ("start\nend\n", 1)


@as_root
def test_a_silent_build_is_cleared_up_after_and_touches_nothing_when_it_wakes(slow_build):
    first = started("--port", "1")
    first.send_signal(signal.SIGSTOP)
    try:
        kill(int(read("task")))
        write({"task.go": ""})
        assert "has gone silent" in make("--local-scheduler", cwd="b").stderr
    finally:
        first.send_signal(signal.SIGCONT)
    assert "has cleared up after it" in first.communicate()[1] and first.returncode == 255
    assert read("disk/out") == "start\nend\n"
    assert "nothing to do" in make("--local-scheduler", cwd="b").stderr


@as_root
def test_builds_that_start_together_on_two_hosts_make_each_target_once(mounts):
    # Both are in the middle of planning for a while.
    mariofile(
        "IMPORT_MODULES = time\nDEFAULT: ${range(10)}\n[n]\n\\d+:\n"
        "    echo ${time.sleep(0.1) or TARGET} | tee -a ../recorder > ${TARGET}\n",
        "disk/mario.ini",
    )
    for build in [start_jobmesh("make", cwd=mount) for mount in mounts]:
        errors = build.communicate()[1]
        assert build.returncode == 0, errors
    assert sorted(map(int, lines("recorder"))) == list(range(10))
    assert sorted(path.name for path in Path("disk/.jobmesh").iterdir()) == [".gitignore", "builds", "lock", "records"]


@as_root
def test_a_pipeline_does_not_start_beside_its_run_on_another_host(mounts):
    class Line(Pipeline):
        def pipeline_logic(self):
            if self.inputs["runtime_directory"].endswith("a"):
                with pytest.raises(JobmeshError, match="running already"):
                    run_recipe(Line, {"runtime_directory": "b"})

    assert run_recipe(Line, {"runtime_directory": "a"}).status == 0
