"""Whatever `jobmesh run` is given to read, it reads as written or refuses with a message."""

import csv
import io
import os
import resource
import subprocess
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.input.pipe_blocks import PipeBlocks
from jobmesh.run.nodes import choose_nodes
from jobmesh.run.options import SECTIONS, parse
from jobmesh.run.output.joblog import JobLog, JobLogRow
from jobmesh.run.resume import PastLog
from jobmesh.run.tasks import TaskMaker
from tests.support.processes import jobmesh

EXAMPLES = int(os.environ.get("JOBMESH_TEST_EXAMPLES", "60"))
quick = settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def joined(*parts, most=12):
    return st.lists(st.sampled_from(parts), max_size=most).map(lambda chosen: parts[0][:0].join(chosen))


CELLS = joined("a", "é", ",", ";", '"', " ", "\nb", "\\").map(lambda text: f"<{text}>")
SCRAPS = joined(b"a", b"1", b",", b'"', b"\t", b"\n", b"\r", b" ", b"\0", b"\xef\xbb\xbf", b"\xff", b"#", b"/", b"@")
WORDS = joined(*"{}1-./#%=$'\"`\\(),:*[ a0k\n\udcff", "{}", "{a}", "<<", "now,fail=", "99999999999", most=5)
NAMES = [option.names.split()[0] for options in SECTIONS.values() for option in options]
OPTIONS = st.sampled_from([f"-{name}" if len(name) == 1 else f"--{name}" for name in NAMES if name != "pipe"])


def rows(*options, data):
    Path("list").write_bytes(data)
    return list(TaskMaker(parse([*options, "e", "::::", "list"])).rows)


@quick
@given(st.lists(st.lists(CELLS, min_size=2, max_size=3), max_size=4), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_a_table_is_read_as_it_was_written(table, encoding):
    csv.writer(text := io.StringIO()).writerows(table)
    assert rows("--csv", data=text.getvalue().encode(encoding)) == [tuple(map(os.fsencode, row)) for row in table]


@quick
@given(st.lists(joined(b"a", b" ", b"\xfe", b"'").filter(bytes.strip)), st.sampled_from([b"\n", b"\r\n", b"\n \n"]))
def test_a_list_is_read_as_it_was_written(values, end):
    assert rows(data=end.join(values)) == [(value,) for value in values]


@quick
@given(st.lists(st.tuples(SCRAPS.filter(lambda text: b"\0" not in text and text[-1:] != b"\r"), st.booleans())))
def test_a_log_is_read_as_it_was_written(tasks):
    log = JobLog("log", keep=False)
    for seq, (command, failed) in enumerate(tasks, 1):
        log.add(JobLogRow(seq, b":", 1.0, 2.0, 0, 0, failed, 0, command))
    log.flush()
    again = [task.line for task in PastLog("log", must_exist=True).failed_tasks()]
    assert again == [command for command, failed in tasks if failed]


@quick
@given(SCRAPS, st.integers(1, 9), st.sampled_from(["-N", "-L", "--block"]), st.sampled_from(["--recend", "--recstart"]))
def test_blocks_add_up_to_their_stream(data, number, size, edge):
    assert b"".join(PipeBlocks(io.BytesIO(data).read, parse([size, str(number), edge, "a"]))) == data


@quick
@given(SCRAPS, st.sampled_from([[], ["--csv"], ["-C,", "--header", ":"], ["-0", "--csv"], ["-L2", "--link"]]))
def test_any_file_is_read_or_refused(data, options):
    Path("log").write_bytes(b"1\t:\t1\t1\t0\t0\t1\t0\ta\n" + data)
    for read in (
        lambda: rows(*options, "-a", "list", data=data),
        lambda: choose_nodes(parse(["--slf", "list"])),
        lambda: parse(["-J", "./list"]),
        lambda: parse(["-j", "list"]),
        lambda: list(PastLog("log", must_exist=True).failed_tasks()),
    ):
        with suppress(JobmeshError):
            read()


@quick
@given(st.lists(st.tuples(OPTIONS, WORDS), max_size=3), st.lists(WORDS, max_size=3), st.lists(WORDS, max_size=3))
def test_any_command_line_is_planned_or_refused(options, command, values):
    words = [word for name, value in options for word in (name, value) if word != "-"]
    with suppress(JobmeshError):
        plan = TaskMaker(parse([*words, *command, ":::", "a", *values]))
        assert all(task.seq > 0 for task in islice(plan.tasks(plan.values(lambda: 2)), 10))


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))


@pytest.mark.parametrize("options", [[], ["--csv"], ["-0"]])
def test_a_line_without_end_is_refused_by_name(options):
    with subprocess.Popen(["tr", "\\0", "x"], stdin=open("/dev/zero"), stdout=subprocess.PIPE) as source:
        done = jobmesh("run", "--dry-run", *options, "e", stdin=source.stdout, status=255, preexec_fn=capped)
        source.kill()
    assert "limit of 16 MiB" in done.stderr


def test_the_longest_line_is_read_and_fails_alone_as_past_arg_max():
    done = jobmesh("run", "-k", "/bin/echo", input=f"a\n{'x' * 2**24}\nb\n", status=1, preexec_fn=capped)
    assert done.stdout == "a\nb\n" and "task 2 on local" in done.stderr and "ARG_MAX" in done.stderr
    assert "limit of 16 MiB" in jobmesh("run", "echo", input="x" * (2**24 + 1), status=255).stderr
