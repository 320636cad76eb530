"""Builds that fail, are stopped, lose a node, or meet another build."""

import os
import signal
from pathlib import Path

import pytest

from jobmesh.make.records import store
from jobmesh.protocols.errors import JobmeshError
from tests.support.builds import make, mariofile, read, reasons, refusal, set_aside, tree, write
from tests.support.daemons import ask
from tests.support.processes import (
    MARK,
    is_alive,
    jobmesh,
    kill,
    lines,
    marked_processes,
    needs,
    start_jobmesh,
    wait_until,
)

# `half` writes its first line, and its second only once the file `go` is there.
HALVES = r"""
    DEFAULT: after
    [first]
    first:
        echo ran >> firsts; touch ${TARGET}
    [half]
    half: first in
        test ! -e ${TARGET} || exit 9
        echo start $(cat in) >> ${TARGET}
        echo $JOBMESH_NODE $$ >> starts
        until [ -e go ]; do test ! -e fail || exit 1; sleep 0.02; done
        echo end >> ${TARGET}
    [after]
    after: half
        cp ${SOURCES} ${TARGET}
"""


@pytest.fixture
def halves():
    mariofile(HALVES)
    write({"in": "old"})


@pytest.fixture
def rebuilding(halves):
    """All has been made once, and the source has changed since."""
    write({"go": ""})
    make()
    os.remove("go")
    os.remove("starts")
    write({"in": "newer"})


def halfway(*arguments, attempts=1):
    build = start_jobmesh("make", *arguments)
    wait_until(lambda: len(lines("starts")) == attempts)
    return build


def ended(build, status):
    errors = build.communicate(timeout=60)[1]
    assert build.returncode == status and "Traceback" not in errors, errors
    return errors


def kill_everything():
    """Frozen first, so that none of them can tidy up after another."""
    mark = os.environ[MARK]
    for number in (signal.SIGSTOP, signal.SIGSTOP, signal.SIGKILL):
        for pid in marked_processes(mark):
            kill(pid, number)
    wait_until(lambda: not marked_processes(mark))


def interrupt(build, how):
    if how == "failure":
        write({"fail": ""})
        assert "mario.ini:6: half failed on local: exit status 1" in ended(build, 1)
        os.remove("fail")
    elif how == "ctrl-c":
        os.killpg(build.pid, signal.SIGINT)
        ended(build, 130)
    else:
        kill_everything() if how == "all killed" else build.kill()
        ended(build, -9)
    wait_until(lambda: not is_alive(int(lines("starts")[0].split()[1])))


@pytest.mark.parametrize("how", ["failure", "ctrl-c", "client killed", "all killed"])
def test_a_half_written_target_is_made_again(halves, how):
    interrupt(halfway(), how)
    assert not os.path.exists("after")
    assert os.path.exists("half") == ("killed" in how)
    assert list(reasons()) == ["half", "after"]
    write({"go": ""})
    make()
    assert (read("after"), lines("firsts")) == ("start old\nend\n", ["ran"])
    assert not os.listdir(".jobmesh/builds")


@pytest.mark.parametrize("how", ["ctrl-c", "all killed"])
def test_the_last_good_target_comes_back(rebuilding, how):
    interrupt(halfway(), how)
    make("first")
    assert read("half") == read("after") == "start old\nend\n"
    assert read(".half.jobmesh-failed") == "start newer\n"
    assert reasons()["half"] == "its last attempt did not finish"


@pytest.mark.parametrize("how", ["client killed", "all killed"])
@pytest.mark.parametrize("earlier", ["halves", "rebuilding"])
def test_a_target_written_by_hand_after_a_kill_is_never_deleted(request, earlier, how):
    request.getfixturevalue(earlier)
    interrupt(halfway(), how)
    wait_until(lambda: not marked_processes(os.environ[MARK]))
    write({"half": "by hand\n", "go": ""})
    told = make("first").stderr
    if how == "client killed":
        assert "half was changed after its command had stopped" in told and read("half") == "by hand\n"
    else:
        assert "is kept as .half.jobmesh-failed" in told
    told = make("half").stderr
    (kept,) = [name for name, text in tree().items() if text == "by hand\n"]
    assert f"kept as {kept}" in told and read("half").endswith("end\n")


@pytest.mark.parametrize("how", ["failure", "ctrl-c", "client killed"])
@pytest.mark.parametrize("edited", [False, True])
def test_what_a_stopped_command_wrote_goes_in_the_end_unless_it_is_edited(rebuilding, how, edited):
    interrupt(halfway(), how)
    make("first")
    write({"go": "", **({".half.jobmesh-failed": "salvaged\n"} if edited else {})})
    assert ("kept as" in make().stderr) == edited
    assert [text for name, text in tree().items() if name.startswith(".")] == ["salvaged\n"] * edited


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_an_edit_to_a_target_that_was_finished_without_its_client_is_never_deleted(rebuilding, number):
    build = halfway("--port", "1", "half")
    build.send_signal(number)
    write({"go": ""})
    jobmesh("wait", "1")
    write({"half": "by hand\n"})
    build.send_signal(signal.SIGCONT)
    build.communicate()
    assert "it is kept as .half.jobmesh-" in make("--force", "half").stderr
    assert set_aside() == ["by hand\n"]


def test_what_is_in_a_targets_place_after_its_node_is_lost_is_kept(mesh, halves):
    agents, nodes = two_nodes(mesh)
    build = halfway(*nodes, "--node-timeout", "3")
    lost, pid = lines("starts")[0].split()
    agents[lost].signal(signal.SIGSTOP)
    keeper = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    kill(keeper, signal.SIGSTOP)
    write({"half": "by hand\n"})
    for doomed in (int(pid), keeper, agents[lost].pid):
        kill(doomed)
    write({"go": ""})
    assert "when it started again is kept as .half.jobmesh-" in ended(build, 0)
    assert (read("half"), set_aside()) == ("start old\nend\n", ["by hand\n"])


def test_a_rule_may_delete_the_records():
    mariofile("clean:\n    rm -r .jobmesh\n")
    assert make().stderr == ""


def test_no_damage_to_a_journal_passes_a_half_written_target(halves):
    interrupt(halfway(), "all killed")
    (journal,) = Path(".jobmesh/builds").glob("*/journal")
    whole = journal.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :] for at in range(len(whole))]
    known = []
    for damaged in [whole[:length] for length in range(len(whole))] + flipped + [whole + bytes(100)]:
        journal.write_bytes(damaged)
        try:
            known.append({path: record.finished for path, record in store.peek().items()})
        except JobmeshError as error:
            known.append(str(error).partition(",")[0])
    refused, recovered = f"{journal} is damaged", {"first": True, "half": False}
    assert known[0] == refused and known[len(whole) - 1] == recovered
    assert all(found in (refused, recovered) for found in known)
    assert list(reasons()) == ["half", "after"]
    journal.write_bytes(whole.replace(b"make 2\n", b"make 3\n", 1))
    assert "journal has format 3" in refusal()


def test_a_target_may_appear_late_but_must_appear():
    mariofile(r"""
        DEFAULT: after-late
        [after]
        after-(.*): \1
            cp ${SOURCES} ${TARGET}
        [late]
        late:
            (sleep 3; echo here > late.part; mv late.part ${TARGET}) &
        [never]
        never:
            true
    """)
    make()
    assert read("after-late") == "here\n"
    errors = make("--latency-wait", "0.2", "after-never", status=1).stderr
    assert "never failed on local: the command succeeded, but never was not there 0.2 s later" in errors
    assert "0 made, 1 failed, 1 left undone" in errors


def test_ctrl_c_ends_the_wait_for_a_target():
    mariofile("DEFAULT: never\n[never]\nnever:\n    echo $$ >> starts\n")
    build = halfway("--latency-wait", "1h")
    wait_until(lambda: not is_alive(int(read("starts"))))
    os.killpg(build.pid, signal.SIGINT)
    assert "0 made, 0 failed, 1 left undone" in ended(build, 130)


def test_what_a_failed_command_left_running_cannot_write_its_target():
    mariofile("out:\n    (sleep 60; echo half > ${TARGET}) & echo $! > pid; exit 1\n")
    make(status=1)
    assert not is_alive(int(read("pid")))


def test_a_time_limit_and_a_demand_that_no_node_meets():
    mariofile("""
        DEFAULT: slow wide fine
        [slow]
        worker_timeout = 1
        slow:
            echo half > ${TARGET}; sleep 60
        [wide]
        RESOURCES_cpus = 5000
        wide:
            touch ${TARGET}
        [fine]
        fine:
            touch ${TARGET}
    """)
    assert refusal().startswith("mario.ini:8: [wide] cannot run: no node has 5000 CPUs")
    assert "no node has 5000 CPUs" in refusal("--port", "1")
    assert list(tree()) == ["mario.ini"] and not os.listdir(".jobmesh/builds")
    errors = make("--bar", "slow", "fine", status=1).stderr
    assert "slow failed on local: it ran past its time limit of 1 s" in errors
    assert "2/2, 1 failed" in errors
    assert sorted(tree()) == [".slow.jobmesh-failed", "fine", "mario.ini"]


@pytest.mark.parametrize(
    ("variables", "arguments", "most"),
    [
        ("", ["--workers", "5"], 5),
        ("", ["--workers", "3", "-S", "8/:"], 3),
        ("RESOURCES_licence = 4", ["-S", "8/:"], 1),
        ("RESOURCES_disk = 2", ["-S", "8/:"], 2),
        ("RESOURCES_cpus = 2", ["-S", "7/:"], 3),
    ],
)
def test_how_many_run_at_once(variables, arguments, most):
    write({"client.cfg": "[resources]\ndisk = 5\n"})
    mariofile(f"""
        DEFAULT: 1 2 3 4 5 6
        [task]
        {variables}
        \\d:
            echo 1 >> recorder; until [ $(wc -l < recorder) -ge {most} ]; do sleep 0.01; done
            sleep 0.05; echo -1 >> recorder; touch ${{TARGET}}
    """)
    make(*arguments)
    changes = list(map(int, lines("recorder")))
    assert max(sum(changes[:end]) for end in range(len(changes))) == most


def test_undeclared_gpus_are_those_of_a_node(mesh):
    mariofile("""
        DEFAULT: 1 2
        [train]
        RESOURCES_gpus = 2
        \\d:
            echo $JOBMESH_NODE $CUDA_VISIBLE_DEVICES | tee -a starts > ${TARGET}
            until [ $(wc -l < starts) = 2 ]; do sleep 0.02; done
    """)
    plain = mesh.agent("plain", "--resource", "gpus=1").url
    assert "no node has 2 gpus: the most is 1. Lower its RESOURCES_gpus" in refusal("-S", plain)
    large = mesh.agent("large", env={**os.environ, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}).url
    make("-S", f"{plain},{large}")
    assert {read("1"), read("2")} == {"large 0,1\n", "large 2,3\n"}


def two_nodes(mesh):
    agents = {name: mesh.agent(name, slots=1) for name in "ab"}
    return agents, ["-S", ",".join(agent.url for agent in agents.values())]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_task_that_moves_meets_no_half_written_target(mesh, rebuilding, number):
    agents, nodes = two_nodes(mesh)
    build = halfway(*nodes, "--node-timeout", "3")
    lost, pid = lines("starts")[0].split()
    agents[lost].signal(number)
    wait_until(lambda: len(lines("starts")) == 2)
    assert lines("starts")[1].split()[0] != lost
    write({"go": ""})
    assert "half starts again" in ended(build, 0)
    assert reasons() == {}
    if number == signal.SIGSTOP:
        agents[lost].signal(signal.SIGCONT)
    wait_until(lambda: not is_alive(int(pid)))
    assert read("half") == read("after") == "start newer\nend\n"
    assert not [name for name in tree() if name.startswith(".")]


def test_a_node_that_does_not_share_the_directory_is_left_out(mesh, tmp_path):
    needs("unshare")
    hidden = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path]
    apart = mesh.agent("apart", prefix=hidden, cwd="/").url
    mariofile("DEFAULT: ${range(20)}\n[n]\n\\d+:\n    echo $JOBMESH_NODE > ${TARGET}\n", "work/mario.ini")
    errors = make("-C", "work", "-S", apart, status=1).stderr
    assert f"does not share the directory {tmp_path}/work" in errors and "--workdir" not in errors
    assert errors.count(" failed: ") == 1 and "0 made, 20 failed" in errors
    make("-C", "work", "-S", f"{apart},:")
    assert {read(f"work/{number}") for number in range(20)} == {"local\n"}


def test_with_no_requeue_a_lost_task_fails(mesh, rebuilding):
    agents, nodes = two_nodes(mesh)
    build = halfway(*nodes, "--no-requeue")
    agents[lines("starts")[0].split()[0]].kill()
    assert "must not run twice" in ended(build, 1)
    assert (len(lines("starts")), read("half")) == (1, "start old\nend\n")
    assert reasons()["half"] == "its last attempt did not finish"


def test_a_second_build_waits_only_for_targets_that_it_shares(halves):
    mariofile("other: in\n    cp in other\n", "other.ini")
    first = halfway()
    make("-f", "other.ini")
    second = start_jobmesh("make", "half")
    assert f"waiting for the build of process {first.pid}" in second.stderr.readline()
    write({"go": ""})
    ended(first, 0)
    assert "nothing to do" in second.stderr.read()
    ended(second, 0)
    assert len(lines("starts")) == 1
    assert reasons() == reasons(file="other.ini") == {}


def test_builds_that_start_together_make_each_target_once():
    mariofile("DEFAULT: ${range(30)}\n[n]\n\\d+:\n    echo ${TARGET} | tee -a recorder > ${TARGET}\n")
    for build in [start_jobmesh("make") for _ in range(4)]:
        ended(build, 0)
    assert sorted(map(int, lines("recorder"))) == list(range(30))


def test_a_command_may_run_a_build_of_its_own():
    mariofile(
        "outer:\n    jobmesh make inner && cp inner outer\n[inner]\ninner:\n    touch inner\n"
        "[loop]\nloop:\n    jobmesh make loop"
    )
    make()
    assert reasons("outer", "inner") == {}
    assert "loop is also to be made by the build that runs this one" in make("loop", status=1).stderr


def test_on_a_standing_controller_a_build_is_a_job_that_outlives_its_client(halves):
    build = halfway("--port", "8082")
    (job,) = ask("jobs")
    assert (job["name"], job["origin"]) == ("DEFAULT", "make")
    build.kill()
    ended(build, -9)
    second = start_jobmesh("make", "--local-scheduler")
    assert "waiting for the build" in second.stderr.readline()
    write({"go": ""})
    ended(second, 0)
    assert (len(lines("starts")), read("after")) == (1, "start old\nend\n")
    jobmesh("wait", str(job["id"]), status=None)
    assert "half" in jobmesh("show", str(job["id"])).stdout
    assert reasons() == {}


def test_a_closed_pipe_stops_the_build_and_loses_no_record():
    mariofile("DEFAULT: a b\n[a]\na:\n    echo a | tee a\n[b]\nb: a\n    touch b; sleep 60\n")
    reader, writer = os.pipe()
    os.close(reader)
    make(stdout=writer, status=141)
    os.close(writer)
    assert list(reasons()) == ["b"]


def test_a_build_over_ssh(sshd, rebuilding):
    sshd.host()
    write({"go": ""})
    make("-S", "host1")
    assert (read("after"), lines("starts")[0].split()[0]) == ("start newer\nend\n", "host1")


def test_a_job_may_be_cancelled_but_not_retried_behind_the_records(rebuilding):
    build = halfway("-p", "1")
    jobmesh("cancel", "1")
    assert "was cancelled" in ended(build, 1)
    write({"fail": ""})
    make("--controller", "home", status=1)
    write({"go": ""})
    told = jobmesh("retry", "2", status=255).stderr
    assert f"run `jobmesh make --controller home` again, in {os.getcwd()}" in told
    assert read("half") == "start old\nend\n"
    make("--controller", "home")
    assert read("half") == "start newer\nend\n"


def test_a_failure_points_out_gnu_makes_variables():
    mariofile("out:\n    echo hello > $@\n", "deep/mario.ini")
    assert "if $@ is meant as in GNU make, write ${TARGET}" in make("-C", "deep", "-j2", status=1).stderr
