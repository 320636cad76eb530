"""--shuf, --pipepart, --memfree, --nice, --plus and --verbose, where GNU parallel offers no comparison."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.faults.test_faults import ANNOUNCE, UNTIL_GO, go, started
from tests.support.daemons import detach
from tests.support.namespaces import as_root
from tests.support.processes import is_alive, jobmesh, lines, start_jobmesh, wait_until

NUMBERS = [str(number) for number in range(1, 41)]


def test_a_shuffled_run_can_be_resumed():
    options = ["run", "-j1", "--shuf", "--joblog", "log"]
    task = "echo {#} $PARALLEL_SEQ {} >>ran; test $(wc -l <ran) != 20"
    jobmesh(*options, "--halt", "now,fail=1", task, ":::", *NUMBERS, status=1)
    assert len(lines("ran")) == 20
    jobmesh(*options, "--resume", task, ":::", *NUMBERS)
    wanted = [f"{number} {number} {number}" for number in NUMBERS]
    assert lines("ran") != wanted and sorted(lines("ran")) == sorted(wanted)


def test_plus_keeps_a_zero_and_its_results_stay_text():
    done = jobmesh("run", "-k", "--plus", 'echo {:-none} "{/a/$(touch x)}"', ":::", "0", "a")
    assert done.stdout == "0 0\na $(touch x)\n" and os.listdir() == []


def test_a_padded_slot_does_not_stop_a_resume():
    for _ in range(2):
        jobmesh("run", "--plus", "-j10", "--joblog", "log", "--resume", "echo {0%} >>ran", ":::", "a")
    assert lines("ran") == ["01"]


def test_verbose_tells_of_a_command_before_it_ends():
    run = start_jobmesh("run", "--verbose", f"{UNTIL_GO}; echo", ":::", "a")
    assert run.stderr.readline() == f"{UNTIL_GO}; echo a\n"
    go()
    assert run.communicate(timeout=60) == ("a\n", "")


@pytest.mark.parametrize("where", ["here", "ssh", "standing", "detached"])
def test_parts_add_up_to_their_file_also_when_tried_again(where, request):
    body = "".join(f"{number}\n" for number in range(300_000))
    Path("big").write_text("head\n" + body)
    task = 'read first; test "$first $JOBMESH_ATTEMPT" = "head 2" && cat'
    options = ["--pipepart", "-a", "big", "--header", ":", "--block", "600k", "--retries", "2", task]
    if where == "ssh":
        request.getfixturevalue("sshd").host("far")
    if where == "standing":
        jobmesh("up")
    if where == "detached":
        jobmesh("wait", job := detach(*options))
        output = jobmesh("logs", job).stdout
    else:
        nodes = {"here": [], "ssh": ["-S", "far"], "standing": ["--controller", "home"]}[where]
        output = jobmesh("run", "-k", *nodes, *options).stdout
    assert hash(output) == hash(body)


def test_a_part_may_be_larger_than_a_block():
    with open("big", "wb") as file:
        file.truncate(2**31 + 10)
    assert jobmesh("run", "-j1", "--pipepart", "--block", "-1", "-a", "big", "wc -c").stdout == f"{2**31 + 10}\n"


def test_a_file_that_shrinks_under_its_parts_is_an_error():
    Path("file").write_text("a\nb\nc\nd\n")
    run = start_jobmesh("run", "-j1", "--pipepart", "--block", "1", "-a", "file", f"touch began; {UNTIL_GO}; cat")
    wait_until(Path("began").exists)
    os.truncate("file", 3)
    go()
    assert "file has shrunk" in run.communicate(timeout=60)[1] and run.returncode == 255


def test_niceness_reaches_another_node_and_is_not_left_there_for_the_next_run(mesh):
    run = ["run", "-S", mesh.agent(slots=1).url, "-N0"]
    assert jobmesh(*run, "--nice", "19", "nice", ":::", "a", "b").stdout == "19\n19\n"
    assert jobmesh(*run, "nice", ":::", "a").stdout == f"{os.nice(0)}\n"


def test_more_free_memory_than_any_node_has_is_refused():
    assert "no node has" in jobmesh("run", "--memfree", "900T", "echo", ":::", "a", status=1).stderr


@as_root
def test_tasks_wait_for_free_memory_and_the_youngest_gives_way():
    def set_free(mebibytes):
        with open("meminfo", "r+") as file:
            file.write(f"MemFree: 0 kB\nMemAvailable: {mebibytes * 1024:12} kB\n")

    Path("meminfo").touch()
    set_free(10)
    task = f"echo $$ >{{}}.pid; {ANNOUNCE}; {UNTIL_GO}; echo {{}} $JOBMESH_ATTEMPT"
    script = 'mount --bind meminfo /proc/meminfo && exec jobmesh run -k -j2 --memfree 100M --retries 2 "$0" ::: a b'
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    run = subprocess.Popen(["unshare", "--mount", "sh", "-c", script, task], **pipes)
    assert "wait for 100 MiB of free memory, and it has 10" in run.stderr.readline() and not lines("started")
    set_free(100)
    started(2)
    older, younger = (int(lines(f"{value}.pid")[0]) for value in "ab")
    set_free(49)
    wait_until(lambda: not (is_alive(younger) and is_alive(older)))
    set_free(60)
    assert not is_alive(younger) and len(lines("started")) == 2
    set_free(100)
    started(3)
    go()
    printed = run.communicate(timeout=60)[0].splitlines()
    assert printed[1] == "b 2" and run.returncode == 0
