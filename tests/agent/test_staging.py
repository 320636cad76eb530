"""Staging through `spawn`, over each kind of link."""

import hashlib
import os
import random
from pathlib import Path

import pytest

from jobmesh import Cluster
from tests.support.processes import kill, lines, peak_memory, wait_until


def files(folder):
    """All that a folder holds, hidden or not."""
    """Unlike `rglob`, `walk` bears a folder that is deleted meanwhile."""
    paths = [Path(parent, name) for parent, folders, names in os.walk(folder) for name in folders + names]
    return sorted(str(path.relative_to(folder)) for path in paths)


def identity(path):
    status = os.stat(path)
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def write(path, data="", mode=0o644):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data if isinstance(data, bytes) else os.fsencode(data))
    Path(path).chmod(mode)


@pytest.fixture
def far(tmp_path_factory):
    """A directory for tasks that is not the caller's."""
    return tmp_path_factory.mktemp("far")


@pytest.fixture
def gate(tmp_path_factory):
    """Commands that note their start, and wait to be let through."""

    class Gate:
        folder = tmp_path_factory.mktemp("gate")

        def wait(self, name):
            return f"echo $$ >> {self.folder}/{name}; until [ -e {self.folder}/{name}.go ]; do sleep 0.02; done"

        def reached(self, name, times=1):
            wait_until(lambda: len(lines(self.folder / name)) >= times)

        def open(self, name):
            (self.folder / f"{name}.go").touch()

    return Gate()


@pytest.fixture(params=["local", "ssh", "agent", "standing"])
def anywhere(request):
    if request.param == "ssh":
        request.getfixturevalue("sshd").host()
        return lambda: Cluster("host1")
    if request.param == "agent":
        return lambda: Cluster(request.getfixturevalue("mesh").agent().url)
    if request.param == "standing":
        request.getfixturevalue("mesh").controller("-S", ":")
        return Cluster.connect
    return Cluster


def test_files_and_folders_go_and_come_back_with_their_modes(anywhere, far):
    big = random.Random(1).randbytes(5_000_000)
    odd = os.fsdecode(b"-a 'b'\n$(c)\xff")
    write("in/tool", "#!/bin/sh\necho ran", 0o750)
    write("in/deep/big", big, 0o600)
    write(f"in/{odd}", "")
    write("outside", "pointed at")
    os.mkdir("in/empty", 0o555)
    os.symlink("deep/big", "in/near")
    os.symlink("../outside", "in/away")
    os.utime("in/tool", (1e9, 1e9))
    with anywhere() as cluster:
        line = "in/tool && mkdir res && cp -a in res/copy"
        result = cluster.spawn(line, cwd=far, inputs=["in"], outputs=["res/copy"]).result()
    assert (result.returncode, result.stdout, result.stderr) == (0, b"ran\n", b"")
    assert files("res/copy") == files("in") and os.listdir("res") == ["copy"]
    for name in ("tool", "deep/big", "empty", odd):
        assert os.stat(f"res/copy/{name}").st_mode == os.stat(f"in/{name}").st_mode
    assert Path("res/copy/deep/big").read_bytes() == big
    assert os.stat("res/copy/tool").st_mtime == 1e9
    assert os.readlink("res/copy/near") == "deep/big"
    assert not os.path.islink("res/copy/away") and Path("res/copy/away").read_text() == "pointed at"
    wait_until(lambda: files(far) == [])


def test_on_a_shared_disk_nothing_of_the_callers_is_rewritten_or_deleted(sshd, tmp_path, far):
    sshd.host()
    write("data/in", "input")
    (far / "data").symlink_to(tmp_path / "data")
    before = identity("data/in")
    with Cluster("host1") as cluster:
        for number, (cwd, folder) in enumerate([(None, "data"), (far, "data"), (far, tmp_path / "data")]):
            line = f"cp data/in data/out{number}; stat -c %i data/out{number}"
            made = cluster.spawn(line, cwd=cwd, inputs=f"{folder}/in", outputs=f"{folder}/out{number}").result()
            assert int(made.stdout) == os.stat(f"data/out{number}").st_ino
    assert identity("data/in") == before
    assert files("data") == ["in", "out0", "out1", "out2"]


def test_a_disk_shared_with_another_machine_is_left_alone_too(monkeypatch, far, gate):
    monkeypatch.setattr("jobmesh.frontend.staging.kernel_id", lambda: b"another machine")
    write("in", "old")
    write("tree/leaf", "leaf")
    with Cluster(slots=1) as cluster:
        cluster.spawn(gate.wait("a"))
        process = cluster.spawn("cat in tree/leaf > out; stat -c %i out", inputs=["in", "tree"], outputs="out")
        gate.reached("a")
        write("in", "edited ")
        before = identity("in"), identity("tree/leaf")
        gate.open("a")
        assert int(process.result().stdout) == os.stat("out").st_ino
    assert (identity("in"), identity("tree/leaf")) == before
    assert (Path("out").read_text(), files(".")) == ("edited leaf", ["in", "out", "tree", "tree/leaf"])


def test_a_share_that_the_mount_hides_is_found_before_anything_is_deleted(monkeypatch):
    # As through sshfs, the node sees other inode numbers than the caller.
    monkeypatch.setattr("jobmesh.frontend.staging.Anchor.of", lambda path: (b"/" + os.path.basename(path), 0, 0))
    monkeypatch.setattr("jobmesh.frontend.staging.kernel_id", lambda: b"another machine")
    write("in", "text")
    write("folder/old")
    with Cluster() as cluster:
        line = "cp in out; cp in folder/new; stat -c %i in out folder/new"
        made = cluster.spawn(line, inputs="in", outputs=["out", "folder"]).result()
    assert files(".") == ["folder", "folder/new", "folder/old", "in", "out"]
    assert [int(word) for word in made.stdout.split()] == [identity(name)[0] for name in ("in", "out", "folder/new")]


def test_what_the_node_had_before_is_never_deleted(far):
    write("same", "same")
    write("stale", "new")
    write("dir/ours", "ours")
    for name, text in {"same": "same", "stale": "old", "dir/theirs": "", "res/theirs": "theirs"}.items():
        write(far / name, text)
    with Cluster() as cluster:
        line = "cat same stale dir/ours | tee res/made"
        process = cluster.spawn(line, cwd=far, inputs=["same", "stale", "dir"], outputs="res")
        assert process.result().stdout == b"samenewours"
    wait_until(lambda: files(far) == ["dir", "dir/theirs", "res", "res/theirs", "same", "stale"])
    assert files("res") == ["made", "theirs"]


@pytest.mark.parametrize(("first", "second"), [("in/a", "in/a"), ("in", "in/a"), ("in/a", "in")])
def test_a_copy_stays_while_any_task_on_any_host_uses_it(sshd, far, gate, first, second):
    sshd.host("host1", home=far)
    write("in/a", "text")
    with Cluster(":,host1") as cluster:
        maker = cluster.spawn(gate.wait("maker"), cwd=far, inputs=first, node="host1")
        gate.reached("maker")
        user = cluster.spawn(f"{gate.wait('user')}; cat in/a", cwd=far, inputs=second, node="local")
        gate.reached("user")
        gate.open("maker")
        assert maker.wait() == 0
        gate.open("user")
        assert user.result().stdout == b"text"
        assert [name for name in files(far) if name != "in"] == []


def test_tasks_that_share_a_folder_never_see_it_half_made(far):
    for number in range(30):
        write(f"in/{number}", "x")
    with Cluster(slots=4) as cluster:
        processes = [
            cluster.spawn("for i in 1 2 3; do ls -A in | wc -l; done", cwd=far, inputs="in") for _ in range(40)
        ]
        assert {process.result().stdout for process in processes} == {b"30\n" * 3}


def test_two_inputs_for_one_path_take_turns(far):
    for number in range(6):
        write(f"v{number}/input", str(number))
    with Cluster(slots=3) as cluster:
        line = "cat input; sleep 0.05; cat input"
        processes = [cluster.spawn(line, cwd=far, inputs=f"v{number}/./input") for number in range(6)]
        assert [process.result().stdout for process in processes] == [b"%d%d" % (n, n) for n in range(6)]


def test_files_follow_a_task_that_moves(sshd, gate):
    hosts = {name: sshd.host(name) for name in ("host1", "host2")}
    write("in", "input ")
    with Cluster("1/host1,1/host2") as cluster:
        cluster.nodes()
        line = f"cp in out; {gate.wait('a')}; echo $JOBMESH_ATTEMPT >> out"
        process = cluster.spawn(line, cwd="~", inputs="in", outputs="out")
        gate.reached("a")
        (first,) = [name for name, host in hosts.items() if (host.home / "in").exists()]
        (agent,) = hosts[first].agents()
        kill(agent)
        gate.reached("a", 2)
        assert files(".") == ["in"]
        gate.open("a")
        assert process.wait() == 0
    assert Path("out").read_text() == "input 2\n"
    assert not (hosts[process.result().node].home / "in").exists()


def test_large_files_stream_through_cut_links_in_flat_memory(mesh, proxy, far):
    agent = mesh.agent()
    between = proxy(agent.port)
    between.cut_after = lambda: 45_000_000
    block, digest = random.Random(2).randbytes(2**20), hashlib.sha256()
    with open("in", "wb") as file:
        for number in range(120):
            file.write(data := b"%d" % number + block)
            digest.update(data)
    with Cluster(between.url, node_timeout=60) as cluster:
        result = cluster.spawn("mv in out", cwd=far, inputs="in", outputs="out").result()
    assert (result.returncode, result.attempts) == (0, 1)
    assert between.connections > 4
    assert hashlib.sha256(Path("out").read_bytes()).digest() == digest.digest()
    assert peak_memory(agent.pid) < 100 * 2**20
    for name in ("in", "out"):
        os.unlink(name)


def test_each_failure_names_its_cause_and_spares_other_tasks(far):
    write("in", "x")
    write("blocked", "a file where a folder is needed")
    write(far / "taken/inner")
    write("taken", "x")
    os.mkfifo("pipe")
    cases = [
        ("true", {"inputs": "absent"}, "absent: No such file"),
        ("true", {"inputs": "pipe"}, "neither a file nor a folder"),
        ("true", {"inputs": "taken"}, "taken: a folder is in its place"),
        ("true", {"outputs": "never"}, "did not make never"),
        ("mkdir blocked; touch blocked/x", {"outputs": "blocked/x"}, "cannot write"),
        ("true", {"inputs": "in", "cwd": "/proc/nowhere"}, "cannot make the working directory /proc/nowhere"),
    ]
    with Cluster() as cluster:
        for line, options, cause in cases:
            result = cluster.spawn(line, **{"cwd": far, **options}).result()
            assert (result.outcome, result.returncode) == ("broken", 1) and cause in result.reason
        failed = cluster.spawn("echo half > log; exit 3", cwd=far, outputs=["log", "never"]).result()
        assert (failed.returncode, failed.reason, Path("log").read_text()) == (3, "", "half\n")
        assert cluster.spawn("cat in", cwd=far, inputs="in").result().stdout == b"x"
    assert files(".") == ["blocked", "in", "log", "pipe", "taken"]


def test_a_killed_task_returns_nothing_and_its_inputs_go(far, gate):
    write("in", "x")
    write("out", "from an earlier run")
    with Cluster() as cluster:
        process = cluster.spawn(f"echo half > out; {gate.wait('a')}", cwd=far, inputs="in", outputs="out")
        gate.reached("a")
        process.kill()
        assert process.result().outcome == "cancelled"
    assert (Path("out").read_text(), files(far)) == ("from an earlier run", ["out"])


def test_staged_and_plain_commands_mix_in_one_lane_and_may_be_killed_at_any_point(far):
    chance = random.Random(3)
    write("common", b"c" * 200_000)
    with Cluster(slots=2) as cluster:
        processes, doomed = {}, set()
        for number in range(300):
            write(f"in/{number}", str(number))
            if number % 3:
                files_of = {"inputs": [f"in/{number}", "common"], "outputs": f"{number}.out"}
                line = f"test -s common && tee {number}.out < in/{number}"
                processes[number] = cluster.spawn(line, cwd=far, **files_of)
            else:
                processes[number] = cluster.spawn(["printf", str(number)], cwd=far)
        for number, process in processes.items():
            if chance.random() < 0.1:
                doomed.add(number + 2)
                processes.get(number + 2, process).kill()
            result = process.result()
            if number not in doomed or result.returncode == 0:
                assert (result.stdout, result.stderr) == (b"%d" % number, b"")
                assert not number % 3 or Path(f"{number}.out").read_text() == str(number)
    wait_until(lambda: set(files(far)) <= {f"{number}.out" for number in doomed})
