"""What `jobmesh run` prints and keeps: live output, progress, results, the job log and resuming from it."""

import csv
import json
import os
import pty
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import EXITED, STDOUT, Result
from jobmesh.run.nodes import choose_nodes
from jobmesh.run.options import parse
from jobmesh.run.output.printer import OutputWriter
from jobmesh.run.output.reporter import TaskReporter
from jobmesh.run.tasks import TaskMaker
from tests.support.processes import jobmesh, kill, lines, needs, start_jobmesh, wait_until

AWAIT_GO = "until test -e go; do sleep 0.01; done"
HEADER = "Seq\tHost\tStarttime\tJobRuntime\tSend\tReceive\tExitval\tSignal\tCommand\n"


def logged(path="log"):
    return [row.split("\t") for row in lines(path)[1:]]


def write_log(*commands, failed=()):
    rows = [f"{n}\t:\t1.0\t  0.1\t0\t0\t{int(n in failed)}\t0\t{text}\n" for n, text in enumerate(commands, 1) if text]
    Path("log").write_text(HEADER + "".join(rows))


def resumed(*words, option="--resume", status=0):
    return jobmesh("run", "--dry-run", option, "--joblog", "log", *words, status=status)


@pytest.mark.parametrize(("options", "early"), [(["--lb", "--tag"], "a\tone\n"), (["-u"], "one\ntw")])
def test_live_output_comes_while_the_task_runs(options, early):
    run = start_jobmesh("run", *options, f"printf 'one\\ntw'; {AWAIT_GO}; echo o; :", ":::", "a")
    assert run.stdout.read(len(early)) == early
    Path("go").touch()
    assert run.stdout.read() == ("o\n" if options == ["-u"] else "a\ttwo\n") and run.wait() == 0


def test_live_output_cannot_be_taken_back_so_a_second_try_is_announced():
    done = jobmesh("run", "--lb", "--retries", "2", "echo try; test -e {} || ! touch {}", ":::", "a")
    assert done.stdout == "try\ntry\n" and "task 1 starts again" in done.stderr


def test_long_output_waits_its_turn_and_leaves_no_file(tmp_path_factory):
    spool = tmp_path_factory.mktemp("spool")
    command = f"test {{}} = 1 && {{ {AWAIT_GO}; }}; seq {{}} 50000; test {{}} != 50 || touch go"
    numbers = range(1, 51)
    arguments = ["-k", "-j2", "--joblog", "log", command, ":::", *map(str, numbers)]
    done = jobmesh("run", *arguments, env={**os.environ, "TMPDIR": str(spool)})
    outputs = ["".join(f"{n}\n" for n in range(first, 50001)) for first in numbers]
    assert hash(done.stdout) == hash("".join(outputs))
    assert [int(row[5]) for row in logged()] == [len(output) for output in outputs]
    assert not list(spool.iterdir())


@pytest.mark.parametrize("options", [["--lb"], ["--lb", "-k"], ["-u", "-j1"]])
def test_long_live_output_comes_whole_and_in_order_by_either_way(options):
    # From too short for a pipe of its own to long enough to fill that.
    counts = [10, 12_000, 15_000, 60_000, 600_000, 1_000_000]
    command = "seq {} | sed s/^/{#}:/"
    done = jobmesh("run", "-j3", *options, "--joblog", "log", command, ":::", *map(str, counts))
    wanted = ["".join([f"{seq}:{n}\n" for n in range(1, count + 1)]) for seq, count in enumerate(counts, 1)]
    got = done.stdout if len(options) > 1 else "".join(sorted(done.stdout.splitlines(True), key=lambda line: line[0]))
    assert hash(got) == hash("".join(wanted))
    assert sorted(int(row[5]) for row in logged()) == [len(text) for text in wanted]


@pytest.mark.parametrize("grouping", ["--group", "--lb", "-u"])
@pytest.mark.parametrize(
    ("slots", "is_serial"), [("-j1", True), ("-S 1/host", True), ("-j2", False), ("-j1 -S a,b", False)]
)
def test_on_one_slot_no_output_overtakes_the_end_of_an_earlier_one(capfd, grouping, slots, is_serial):
    options = parse([grouping, *slots.split(), "echo", ":::", "a", "b"])
    choose_nodes(options)
    feeder = SimpleNamespace(stager=None, tasks={1: None, 2: None}, sent={})
    reporter = TaskReporter(options, TaskMaker(options), feeder, OutputWriter())
    if feeder.order is not None:
        feeder.order += feeder.tasks
    for task in (2, 1):
        reporter.output(Output(1, task, 1, STDOUT, 0, b"%d\n" % task))
        reporter.ended(Result(task, EXITED, 0, "local", 1, 0.0, 0.0, 0.0, 0, "", b""))
    reporter.close()
    assert capfd.readouterr().out == ("1\n2\n" if is_serial else "2\n1\n")


def test_endless_live_output_waits_for_its_reader_and_ends_with_it(tmp_path_factory):
    spool = tmp_path_factory.mktemp("spool")
    run = start_jobmesh("run", "--lb", "--tmpdir", spool, "echo $$ >pid; exec yes", ":::", "y", text=False)
    assert run.stdout.read(50_000_000).count(b"y\n") == 25_000_000
    assert any(path.is_fifo() for path in spool.glob("*/*"))
    written = Path(f"/proc/{lines('pid')[0]}/io").read_text().split()[3]
    assert int(written) < 100_000_000
    run.stdout.close()
    assert run.wait(30) == 141
    wait_until(lambda: not list(spool.iterdir()))


def test_long_output_can_be_appended_to_a_file():
    with open("out", "a") as out:
        jobmesh("run", "head /dev/zero -c", ":::", "3000000", "2000000", stdout=out)
    assert os.path.getsize("out") == 5_000_000


@pytest.mark.parametrize("option", ["--joblog", "--results"])
def test_a_record_that_cannot_be_written_is_an_error(option):
    os.symlink("/dev/full", "full.csv")
    assert "No space left" in jobmesh("run", option, "full.csv", "echo", ":::", "a", status=255).stderr
    assert "/dev/null/x" in jobmesh("run", option, "/dev/null/x", "touch", ":::", "ran", status=255).stderr
    assert not os.path.exists("ran")


def test_a_task_whose_output_was_not_written_is_not_logged():
    with open("/dev/full", "w") as full:
        jobmesh("run", "--joblog", "log", "echo", ":::", "a", stdout=full, status=255)
    assert logged() == []


def test_progress_has_a_row_for_each_node():
    done = jobmesh("run", "--eta", "exit", ":::", "0", "0", "3", status=1)
    assert re.search(r"100% 3/3, 1 failed .*\n  :  0 running, 3 done, 1 failed, \S+ each\n$", done.stderr)


def test_the_bar_knows_the_total_early_and_gives_way_to_output():
    ours, theirs = pty.openpty()
    Path("list").write_text("x\n" * 40_000)
    command = "test {#} = 1 && echo hello || sleep 60"
    run = start_jobmesh("run", "--progress", "-j1", command, "::::", "list", stdout=theirs, stderr=theirs)
    os.close(theirs)
    seen = b""
    while b" 1/40000" not in seen:
        seen += os.read(ours, 4096)
    run.send_signal(signal.SIGINT)
    assert run.wait(30) == 130
    os.close(ours)
    assert re.search(rb"(^|\x1b\[[JK])hello\r\n", seen)


def test_results_stay_in_their_folder_and_apart():
    values = ["..", ".", "x" * 300 + "1", "x" * 300 + "2"]
    jobmesh("run", "--results", "r", "echo", ":::", *values)
    assert sorted(path.read_text().strip() for path in Path("r/1").glob("*/stdout")) == sorted(values)
    jobmesh("run", "--pipe", "-N1", "--results", "p", "cat", input="a\nb\n")
    assert [Path(f"p/seq/{n}/stdout").read_text() for n in (1, 2)] == ["a\n", "b\n"]


def test_tables_keep_text_as_text():
    jobmesh("run", "-k", "--results", "t.csv", "printf %s", ":::", "=1+1", "-1.5", 'a,"b"\r')
    with open("t.csv", newline="") as table:
        assert [row["Stdout"] for row in csv.DictReader(table)] == ["'=1+1", "-1.5", 'a,"b"\r']
    jobmesh("run", "--results", "t.json", r"printf '\377\t'; yes é | head -200000; :", ":::", "a")
    assert os.fsencode(json.loads(Path("t.json").read_text())["Stdout"]) == b"\xff\t" + "é\n".encode() * 200_000


def test_an_interrupted_run_is_resumed_where_it_stopped():
    arguments = ["-j1", "--joblog", "log", f"echo {{}} >>began; test {{}} = a || {AWAIT_GO}; echo {{}}", ":::", *"abc"]
    run = start_jobmesh("run", *arguments)
    wait_until(lambda: lines("began") == ["a", "b"])
    run.send_signal(signal.SIGINT)
    assert run.communicate(timeout=30)[0] == "a\n" and run.returncode == 130
    Path("go").touch()
    assert jobmesh("run", "--resume", *arguments).stdout == "b\nc\n"
    assert [row[0] for row in logged()] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (["echo a", "echo b"], "echo ::: b a c"),
        (["echo a", "echo b"], "echo ::: a"),
        (["", "echo b"], "echo ::: a c"),
        (["echo 1"], "cat ::: 11"),
        (["echo a.txt"], "cat ::: a"),
        (["sleep 1; echo 2"], "sleep 1; echo ::: 1"),
        (["echo a b"], "echo ::: a"),
        (["make a"], "::: make"),
    ],
)
def test_resuming_with_other_input_is_refused_before_anything_runs(before, now):
    write_log(*before)
    done = resumed(*now.split(), status=255)
    assert done.stdout == "" and "no longer matches the job log log" in done.stderr


def test_resuming_with_other_blocks_is_refused():
    arguments = ["run", "--pipe", "-N1", "--resume", "--joblog", "log", "cat"]
    jobmesh(*arguments, input="a\n")
    assert "2 bytes of stdin" in jobmesh(*arguments, input="other\nb\n", status=255).stderr


def test_a_mended_command_may_be_resumed():
    write_log("gzp 'a b' >'a b'.gz", "gzp c >c.gz", failed=[2])
    done = resumed("gzip -c {} >{}.gz", ":::", "a b", "c", option="--resume-failed")
    assert done.stdout == "gzip -c c >c.gz\n" and "1 had run with another command" in done.stderr


def test_a_log_that_was_edited_or_cut_short_is_read():
    write_log("echo a", "echo b")
    Path("log").write_bytes(b"\xef\xbb\xbf" + Path("log").read_bytes().replace(b"\n", b"\r\n\r\n") + b"3\t:\t1.")
    assert jobmesh("run", "--resume", "--joblog", "log", "echo", ":::", *"abc").stdout == "c\n"
    assert resumed("echo", ":::", *"abcd").stdout == "echo d\n"


def test_a_row_cut_short_in_its_command_does_not_count():
    write_log("echo a", "echo bcd")
    Path("log").write_text(Path("log").read_text()[:-3])
    assert jobmesh("run", "--resume", "--joblog", "log", "echo", ":::", "a", "bcd").stdout == "bcd\n"
    assert resumed("echo", ":::", "a", "bcd").stdout == ""


def test_a_file_that_is_no_log_is_left_alone():
    Path("log").write_text("my notes\n")
    assert "line 1 of log" in jobmesh("run", "--resume", "--joblog", "log", "echo", ":::", "a", status=255).stderr
    assert lines("log") == ["my notes"]


def test_halt_now_kills_what_runs_and_logs_only_what_ended():
    commands = ["echo partial; touch go; sleep 60", f"{AWAIT_GO}; exit 7", "touch late"]
    done = jobmesh("run", "-j2", "--halt", "now,fail=1", "--joblog", "log", ":::", *commands, status=7, timeout=40)
    assert done.stdout == "" and "task 2 failed" in done.stderr
    assert [row[0] for row in logged()] == ["2"] and not os.path.exists("late")


def test_halt_soon_lets_running_tasks_end_and_try_again():
    second = f"{AWAIT_GO}; test -e again && echo ended || ! touch again"
    arguments = ["-j2", "--retries", "2", "--halt", "soon,fail=1", ":::", "exit 7", second, *["touch late"] * 100]
    run = start_jobmesh("run", *arguments)
    assert "starting no more tasks" in run.stderr.readline()
    Path("go").touch()
    assert run.communicate(timeout=30)[0] == "ended\n" and run.returncode == 7 and not os.path.exists("late")


def test_a_timeout_may_be_a_share_of_the_median():
    arguments = ["-k", "--timeout", "1000%", "--joblog", "log", "sleep", ":::", "60", "0.2", "0.2", "0.2"]
    assert "time limit" in jobmesh("run", "-j2", *arguments, status=1, timeout=55).stderr
    assert [row[6:8] for row in logged()] == [["-1", "15"], *[["0", "0"]] * 3]


def test_a_delay_spaces_the_starts():
    jobmesh("run", "-k", "-j3", "--delay", "0.4", "--joblog", "log", "true", ":::", "a", "b", "c")
    assert float(logged()[2][2]) - float(logged()[0][2]) > 0.4


def test_set_up_gives_tasks_its_environment():
    done = jobmesh("run", "-k", "--setup", "echo loading; export TOOL=x", "echo $TOOL", ":::", "a", "b")
    assert done.stdout == "x a\nx b\n" and done.stderr.count("loading") == 1


def test_a_task_that_is_slow_beside_the_median_is_tried_again():
    slow = "echo >>tries; test $JOBMESH_ATTEMPT = 2 || sleep 60"
    arguments = ["-j2", "--timeout", "1000%", "--retries", "2", "--joblog", "log", ":::", slow, *["sleep 0.2"] * 3]
    jobmesh("run", *arguments, timeout=55)
    assert len(lines("tries")) == 2 and [row[6:8] for row in logged()] == [["0", "0"]] * 4


@pytest.mark.parametrize("where", [[], ["--controller", "home"]])
def test_a_file_of_slots_is_followed_while_the_run_goes_on(where):
    if where:
        jobmesh("up", "-S", "4/:")
    Path("slots").write_text("1\n")
    late = "mkdir alone && sleep 0.1 && rmdir alone"
    run = start_jobmesh("run", *where, "-j", "slots", ":::", *[f"echo >>began; {AWAIT_GO}"] * 3, *[late] * 4)
    wait_until(lambda: lines("began"))
    Path("slots").write_text("3\n")
    wait_until(lambda: len(lines("began")) == 3)
    os.mkfifo("next")  # in the file's place, to learn when it has been read
    os.rename("next", "slots")
    with open("slots", "w") as fifo:
        Path("next").write_text("many\n")
        os.rename("next", "slots")
        fifo.write("1\n")
    assert "-j slots: 'many' is not a number of slots" in run.stderr.readline()
    Path("go").touch()
    assert run.communicate(timeout=60)[1] == "" and run.returncode == 0


def test_long_output_outlasts_its_agent_and_not_its_caller(tmp_path_factory):
    needs("ps")
    spool = tmp_path_factory.mktemp("spool")
    agent = "ps -o ppid= $(ps -o ppid= $PPID)"
    commands = ["head -c 300000 /dev/zero", "head -c 200000 /dev/zero", f"{agent} >>agents; {AWAIT_GO}"]
    run = start_jobmesh("run", "-j1", "--tmpdir", spool, ":::", *commands, text=False)
    wait_until(lambda: lines("agents"))  # The caller is held up by the first task's output, which no one reads yet.
    kill(int(lines("agents")[0]))
    wait_until(lambda: len(lines("agents")) == 2)
    assert len(run.stdout.read(500_000)) == 500_000 and list(spool.iterdir())
    run.kill()
    run.communicate()
    wait_until(lambda: not list(spool.iterdir()))
