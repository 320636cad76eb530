"""Files with `jobmesh run` on ssh hosts, the manual's page on them, and the example."""

import os
import subprocess
import sys
from pathlib import Path

from tests.agent.test_staging import files, identity, write
from tests.support.docs import example
from tests.support.processes import ROOT, jobmesh, needs, start_jobmesh, wait_until

CLICKS = ROOT / "examples/clicks"


def shell(line):
    done = subprocess.run(["bash", "-ec", line], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_divide_aggregate_and_collect_gives_the_serial_runs_output(sshd):
    hosts = [sshd.host("host1"), sshd.host("host2")]
    shell(f"python3 {CLICKS}/make_clicks.py 5000 > clicks.txt")
    serial = shell(f"python3 {CLICKS}/aggregate.py clicks.txt | python3 {CLICKS}/collect.py")
    assert len(serial.splitlines()) > 500
    for nodes in ("1/host1,1/host2", "1/:,host1"):
        assert shell(f"{CLICKS}/run.sh clicks.txt {nodes}") == serial
    wait_until(lambda: [files(host.home) for host in hosts] == [[], []])


def test_the_manuals_examples_run(sshd):
    hosts = [sshd.host("host1"), sshd.host("host2")]
    ran = shell(example("docs/ssh.md", "sh", "ran on"))
    assert sorted(line.split()[0] for line in ran.splitlines()) == ["a", "b", "c"]
    write("words.txt", "pear\napple\n")
    for name in "abcdef":
        write(f"logs/{name}.log", f"{name} apple\n{name} plum\n")
    shell(example("docs/ssh.md", "sh", "--trc"))
    assert [Path(f"logs/{name}.hits").read_text() for name in "abcdef"] == [f"{name} apple\n" for name in "abcdef"]
    write("script.py", example("docs/ssh.md", "python", "outputs="))
    assert shell(f"{sys.executable} script.py") == "apple\npear\n\n"
    wait_until(lambda: [files(host.home) for host in hosts] == [[], []])


def test_a_base_file_goes_once_and_without_cleanup_copies_stay(sshd, tmp_path):
    host = sshd.host()
    write("base/data", "data")
    write("deep/in/a", "a")
    line = "cat in/a base/data > out{#}; stat -c %i.%z base/data"
    moves = ["--basefile", "base", "--transferfile", f"{tmp_path}/deep/./in/a", "--return", "deep/./out{#}"]
    done = jobmesh("run", "-S", "3/host1", *moves, line, ":::", *"123456")
    assert len(done.stdout.splitlines()) == 6 and len(set(done.stdout.splitlines())) == 1
    outputs = [f"out{number}" for number in range(1, 7)]
    assert files(host.home) == ["base", "base/data", "in", "in/a", *outputs]
    assert [Path("deep", name).read_text() for name in outputs] == ["adata"] * 6


def test_cleanup_on_a_host_that_logs_in_to_the_callers_directory_keeps_inputs_and_results(sshd, tmp_path):
    sshd.host(home=tmp_path)
    for name in ("a", "base"):
        write(name, name)
    before = identity("a"), identity("base")
    jobmesh("run", "-S", "host1", "--basefile", "base", "--trc", "{}.out", "cat {} base > {}.out", ":::", "a")
    assert (identity("a"), identity("base")) == before
    assert (files("."), Path("a.out").read_text()) == (["a", "a.out", "base"], "abase")


def test_fresh_directories_get_the_base_file_each_and_go_afterwards(sshd):
    host = sshd.host()
    for name in ("a", "b", "c", "base"):
        write(name, name)
    moves = ["--workdir", "...", "--basefile", "base", "--trc", "{}.out"]
    jobmesh("run", "-S", "host1", *moves, "ls | tr -d '\\n' > ../{#}; mv ../{#} {}.out", ":::", *"abc")
    assert [Path(f"{name}.out").read_text() for name in "abc"] == ["abase", "bbase", "basec"]
    wait_until(lambda: files(host.home) == [])


def test_a_rerun_on_the_same_disk_cleans_up_after_a_killed_agent(sshd):
    needs("ps")
    host = sshd.host()
    write("in", "text")
    line = "test $JOBMESH_ATTEMPT = 2 || { kill -9 $(ps -o ppid= $(ps -o ppid= $PPID)); sleep 60; }; cat {}"
    assert jobmesh("run", "-S", "host1", "--transfer", "--cleanup", line, ":::", "in").stdout == "text"
    wait_until(lambda: os.listdir(host.home) == [])


def test_a_result_that_the_caller_could_not_keep_stays_on_the_node(sshd):
    host = sshd.host()
    write("blocked", "a file where a folder is needed")
    line = "mkdir -p blocked; echo made > {}"
    done = jobmesh("run", "-S", "host1", "--return", "{}", "--cleanup", line, ":::", "blocked/a", "b", status=1)
    assert "is still on host1" in done.stderr and Path("b").read_text() == "made\n"
    wait_until(lambda: files(host.home) == ["blocked", "blocked/a"])


def test_results_stay_on_the_node_if_the_caller_dies_before_it_has_them(sshd):
    host = sshd.host()
    write("changed", "old\n")
    write("other")
    held = f"touch {os.getcwd()}/began; until test -e go; do sleep 0.01; done"
    line = f"test {{}} = changed || {{ {held}; }}; echo new >>{{}}; echo made >{{}}.out"
    moves = ["--trc", "{}", "--return", "{}.out", "--node-timeout", "3"]
    # Its first task's output fills the pipe, so the caller never gets to put anything in place.
    run = start_jobmesh("run", "-u", "-S", "1/host1", *moves, f"seq 100000; {line}", ":::", "changed", "other")
    wait_until(lambda: os.path.exists("began"))
    run.kill()
    run.communicate()
    wait_until(lambda: not host.agents())
    assert Path("changed").read_text() == "old\n" and files(host.home) == ["changed", "changed.out"]
    assert (host.home / "changed").read_text() == "old\nnew\n"


def test_an_earlier_tasks_output_does_not_pass_for_a_later_ones(sshd):
    host = sshd.host()
    moves = ["--return", "{#}/./out", "--cleanup", "--retries", "2"]
    jobmesh("run", "-S", "1/host1", *moves, "echo {} >>out; test $JOBMESH_ATTEMPT = 2", ":::", *"abcd")
    assert [Path(f"{number}/out").read_text() for number in "1234"] == ["a\n", "b\n", "c\n", "d\n"]
    wait_until(lambda: files(host.home) == [])
