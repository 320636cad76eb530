"""--shuf, --pipepart, --plus and --verbose, where GNU parallel offers no comparison."""

import os
from pathlib import Path

import pytest

from tests.support.daemons import detach
from tests.support.processes import jobmesh, lines, start_jobmesh, wait_until
from tests.test_faults import UNTIL_GO, go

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
