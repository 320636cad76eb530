"""`jobmesh run` on ssh hosts: node lists, groups, directories and files."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.parallel import assert_same, contents
from tests.support.processes import jobmesh, lines, needs, wait_until

WHERE = "echo ${SSH_HOST:-here}"


@pytest.mark.parametrize(
    "line",
    [
        "mkdir in; cp letters in/a.txt; P -S far --trc {.}.out --basefile digits 'cat {} digits >{.}.out' ::: in/a.txt",
        "P -k -S far --wd ... --transferfile {1} --transferfile {2} --cleanup cat ::: $PWD/./letters ::: digits",
        'f() { echo "$V $1 $SSH_HOST"; pwd; }; export -f f; V=1 P -S far --env f,V f ::: a',
        "P -k -S 1/far,: --onall --tag 'echo {}; exit {}' ::: 0 1 2",
        "echo '@g/2/far' >nodes; P --slf nodes -S :,@g --tagstring {#} 'echo $SSH_HOST' ::: a",
    ],
)
def test_as_in_gnu_parallel(sshd, line, tmp_path):
    needs("rsync")
    far = sshd.host("far")
    assert assert_same(line, tmp_path).stdout or "--trc" in line
    wait_until(lambda: not any(names for _, _, names in os.walk(far.home)))


def test_cleanup_spares_the_callers_files_on_a_shared_disk(sshd, tmp_path):
    sshd.host("far", home=tmp_path)
    Path("a b.txt").write_text("data\n")
    jobmesh("run", "-S", "far", "--joblog", "log", "--trc", "{.}.out", "cp {} {.}.out", ":::", "a b.txt")
    assert lines("a b.txt") == lines("a b.out") == ["data"]
    assert lines("log")[1].split("\t")[1] == "far"


def test_files_go_with_each_value_and_a_missing_one_fails_its_task(sshd):
    far = sshd.host("far")
    for name in "abc":
        Path(name).write_text(name)
    arguments = ["-S", "far", "--wd", "work/{#}", "-n2", "--transfer", "--return", "{}.out"]
    done = jobmesh("run", *arguments, "for f in {}; do cp $f $f.out; done", ":::", *"abcd", status=1)
    assert [lines("a.out"), lines("b.out")] == [["a"], ["b"]] and "task 2 on far: cannot send" in done.stderr
    assert sorted(contents(far.home)) == ["work/1/a", "work/1/a.out", "work/1/b", "work/1/b.out"]


def test_a_result_that_cannot_be_put_in_place_fails_its_task(sshd):
    sshd.host("far")
    Path("blocked").touch()
    done = jobmesh(
        "run", "-S", "far", "--return", "blocked/{}", "mkdir blocked; touch blocked/{}", ":::", "a", status=1
    )
    assert "blocked" in done.stderr


def test_a_value_may_name_its_group(sshd):
    sshd.host("far")
    values = ["a@big", "b@small", "c@far", "d@other+small"]
    done = jobmesh("run", "-k", "--hostgroups", "-S", "@big/far,@small/:", WHERE, ":::", *values)
    assert done.stdout == "far a\nhere b\nfar c\nhere d\n"
    assert "group none" in jobmesh("run", "-S", "far,@none", "echo", ":::", "a", status=255).stderr


def test_nonall_goes_on_without_a_host_that_is_down(sshd):
    sshd.host("wk1"), sshd.host("wk2")
    Path("site").write_text("ClusterName = site\nCompute.Nodes = [ wk1..3 ]\n")
    done = jobmesh("run", "--ssh", sshd.ssh, "--slf", "site", "--nonall", "--tag", WHERE, status=1)
    assert done.stdout == "wk1\twk1\nwk2\twk2\n" and "wk3" in done.stderr and "Connection refused" in done.stderr


def test_a_list_of_nodes_as_windows_saves_it():
    Path("nodes").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n\t3/:  # this one\r\nfar\r\n")
    assert jobmesh("run", "--slf", "nodes", "--nonall", "--tag", "--dry-run", "id").stdout == ":\tid \nfar\tid \n"
    Path("nodes").write_text("# none\n")
    assert "names no node" in jobmesh("run", "--slf", "nodes", "echo", ":::", "a", status=255).stderr


def test_large_blocks_reach_a_host_through_a_pipe(sshd):
    sshd.host("far")
    data = b"".join(b"%d\n" % n for n in range(400_000))
    done = jobmesh("run", "-k", "-S", "far", "--pipe", "test -p /dev/stdin && cat", input=data, text=False)
    assert hash(done.stdout) == hash(data)


def test_the_current_directory_is_taken_from_home(sshd, tmp_path):
    far = sshd.host("far")
    for home in (tmp_path, far.home):
        (home / "project").mkdir()
    options = {"cwd": "project", "env": {**os.environ, "HOME": str(tmp_path)}}
    assert jobmesh("run", "-S", "far", "--wd", ".", "pwd; :", ":::", "a", **options).stdout == f"{far.home}/project\n"


def test_a_standing_controller_takes_the_same_options():
    jobmesh("up", "-S", "@near/2/:")
    options = ["--controller", "home", "-k", "--tag", "-S", "@near", "--halt", "soon,fail=1", "-j1"]
    assert jobmesh("run", *options, "echo {}; exit {}", ":::", "0", "3", "0", status=3).stdout == "0\t0\n3\t3\n"
    line = "jobmesh logs -f $(seq 300000 | jobmesh run --detach --pipe wc -l)"
    assert sum(map(int, subprocess.check_output(["bash", "-c", line]).split())) == 300_000


def test_tasks_take_the_resources_that_they_ask_for(mesh):
    agent = mesh.agent("a", "--resource", "gpus=1", slots=4)
    wants = ["--cpus", "2", "--memory", "200MB", "--resource", "gpus=1", "--priority", "-1"]
    command = "mkdir gpu && echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS && sleep 0.1 && rmdir gpu; :"
    assert jobmesh("run", "-S", agent.url, *wants, command, ":::", "a", "b").stdout == "0 2\n" * 2
