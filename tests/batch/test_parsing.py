"""Scripts, options and values, with no controller."""

import io
import os
import time
from contextlib import suppress
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobmesh.batch import file_patterns, option_values, records, times
from jobmesh.batch.arrays import common, covers, merged, parse_array, parse_id, spelled
from jobmesh.batch.dependencies import parse_conditions
from jobmesh.batch.job_environment import parse_export_file
from jobmesh.batch.options import SBATCH
from jobmesh.batch.resources import parse_resources
from jobmesh.batch.script import MAX_SCRIPT_BYTES, read_script
from jobmesh.batch.shims import columns, sacct_fields, squeue
from jobmesh.controller.nodes.slurm.spelling import parse_allocation
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Condition

CLEAN = b"#!/bin/bash -e\n#SBATCH -J name\n#SBATCH --time=5 # minutes\n\necho hello\n"
ranges = st.builds(lambda a, n, step: range(a, a + n, step), st.integers(0, 40), st.integers(1, 30), st.integers(1, 7))
quickly = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def read(text):
    return read_script(io.BytesIO(text), "job.sh")


def options(text):
    return SBATCH.parse(text.split())[0]


@pytest.mark.parametrize("saved", [CLEAN.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + CLEAN, b"\n \n" + CLEAN])
def test_a_script_as_people_save_it_reads_as_the_clean_one(saved):
    assert read(saved) == read(CLEAN) == (CLEAN, ["/bin/bash", "-e"], {"job-name": "name", "time": "5"}, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (CLEAN.replace(b"\n", b"\r"), "end in CR"),
        (b"echo\n", "must start with #!"),
        (b"#!\n", "must start with #!"),
        (b"#!/bin/sh\n\n#SBATCH --time = 5\n#SBATCH -n 1\n", "line 3: '5' is not an option"),
        (b"#!/bin/sh\n#SBATCH -J 'a\n", "line 2: the quote ' is never closed"),
        (b"#!/bin/sh\n#SBATCH -n 1\n#SBATCH --mail=x\n", "line 3: --mail could be any of --mail-type, --mail-user"),
        (b"#!/bin/sh\n#SBATCH --container=x\n", "--container is not supported"),
        ("#!/bin/sh\n#SBATCH \N{EN DASH}-time=5\n".encode(), "line 2: .* typeset dash"),
        ("#!/bin/sh\n#SBATCH --output=\u201clog\u201d\n".encode(), "typeset dash or quote"),
        (b"#!/bin/sh\n#SBATCH -n 1\n#SBATCH hetjob\n", "line 3: heterogeneous"),
        (b"#!/bin/sh\n#SBATCH --hold=1\n", "--hold takes no value"),
        (b"#!/bin/sh\n#SBATCH -J\n", "--job-name needs a value"),
    ],
)
def test_a_bad_script_is_refused_with_the_cause(text, message):
    with pytest.raises(JobmeshError, match=message):
        read(text)


def test_the_limit_on_a_script():
    assert len(read(CLEAN.ljust(MAX_SCRIPT_BYTES, b"#")).text) == MAX_SCRIPT_BYTES
    with pytest.raises(JobmeshError, match="16 MiB"):
        read(CLEAN.ljust(MAX_SCRIPT_BYTES + 1, b"#"))


def test_a_directive_below_the_first_command_draws_a_warning():
    script = read(CLEAN + b"#SBATCH -n 4\n")
    assert script.warnings == ["job.sh, line 6: #SBATCH has no effect below the first command, on line 5"]
    assert "ntasks" not in script.options
    assert read(b"#!/bin/sh\n#sbatch -n 4\n")[2:] == (
        {},
        ["job.sh, line 2: this is a comment, since #SBATCH must be in capitals"],
    )


def test_optional_values_must_be_attached_and_the_last_of_two_opposites_counts():
    found = SBATCH.parse(["-HJa", "--no-requeue", "--requeue", "--workdir=d", "--nice", "5", "-n"])
    assert found == ({"hold": "", "job-name": "a", "requeue": "", "chdir": "d", "nice": ""}, ["5", "-n"])


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("-n 3 -c 2 --mem-per-cpu 1G", (3, 2, 6, 0, 6144, {})),
        ("--gres gpu:a100:2,fpga --mem-per-gpu 10 --cpus-per-gpu 3", (1, 1, 6, 2, 20, {"fpga": 1})),
        ("--gres gpu:2080ti -N 1-4 --ntasks-per-node 4 -O", (4, 1, 1, 1, 0, {})),
        ("-G v100:2 --ntasks-per-gpu 2 --gres gpu:0", (4, 1, 4, 2, 0, {})),
    ],
)
def test_what_a_job_asks_for(text, shape):
    assert parse_resources(options(text)) == shape


@quickly
@given(st.lists(ranges, min_size=1, max_size=6))
def test_an_array_holds_each_index_once_in_order(parts):
    numbers = sorted(set().union(*parts))
    assert [number for part in merged(parts) for number in part] == numbers
    assert [number for part in parse_array(spelled(parts)).ranges for number in part] == numbers


@quickly
@given(ranges, ranges)
def test_the_numbers_that_two_ranges_share(ours, theirs):
    assert list(common(ours, theirs)) == sorted(set(ours) & set(theirs))


def test_arrays_stay_ranges_up_to_their_limit():
    assert parse_array("1-5000000,5000001-10000000%7") == ([range(1, 10_000_001)], 1, 7)
    with pytest.raises(ValueError, match="past the limit of 10,000,000"):
        parse_array("0-999999999999999")
    with pytest.raises(ValueError, match="10,000,001 tasks is past the limit"):
        parse_array("0-10000000")


def test_a_task_goes_by_two_ids():
    assert parse_id("12_3") == parse_id("1200000003") == (12, [range(3, 4)])
    assert parse_id("12") == parse_id("12_*") == (12, None)


def test_dependencies():
    assert parse_conditions(options("-d afterok:1:2_3?after:4+2?5")) == (
        [
            Condition("succeeded", 1),
            Condition("succeeded", 2, 3),
            Condition("started", 4, delay=120.0),
            Condition("ended", 5),
        ],
        True,
    )
    for text in ("afterok:", "afterok", "before:1", "afterok:1,", "singleton:1"):
        with pytest.raises(JobmeshError, match="--dependency"):
            parse_conditions({"dependency": text})


def test_times_to_begin():
    def begin(text):
        return parse_conditions({"begin": text})[0][0].delay

    assert begin("now+2hours") == pytest.approx(time.time() + 7200, abs=60)
    assert begin("2031-01-20T12:34") == datetime(2031, 1, 20, 12, 34).timestamp()
    assert begin("01/20/31-12:34am") == begin("012031T0:34") == datetime(2031, 1, 20, 0, 34).timestamp()
    assert datetime.fromtimestamp(begin("4pm")).hour == 16
    assert -60 < begin("midnight") - time.time() <= 25 * 3600
    with pytest.raises(JobmeshError, match="--begin=25:00"):
        begin("25:00")


def test_host_lists():
    assert option_values.hosts("n[08-10,3]a,login") == ["n08a", "n09a", "n10a", "n3a", "login"]
    with pytest.raises(ValueError, match="100,000"):
        option_values.hosts("n[1-9999][1-9999]")


@quickly
@given(st.lists(ranges, max_size=4), st.lists(ranges, max_size=3))
def test_whether_one_array_has_all_the_indices_of_another(whole, part):
    assert covers(merged(whole), merged(part)) == (set().union(*part) <= set().union(*whole))
    assert covers(merged(whole + part), merged(part))


@pytest.mark.parametrize(
    "saved",
    [
        b"A=1\0B=two # words\0",
        b"A=1\0B=two # words",
        b"\xef\xbb\xbfA=1  \r\n\r\n# a comment\r\n\tB='two # words'\r\n",
        b'A=1 # one\nB="two # words" # two',
    ],
)
def test_an_export_file_as_people_save_it(saved):
    assert parse_export_file(saved, "f") == {"A": "1", "B": "two # words"}


def test_a_bad_export_file_is_refused_with_the_cause():
    for data, message in ((b"A=1\nexport B=2\n", "line 2: write NAME=VALUE"), ("A=1".encode("utf-16"), "UTF-16")):
        with pytest.raises(JobmeshError, match=message):
            parse_export_file(data, "f")


@quickly
@given(st.text(st.sampled_from("ab \t#'\"\\=-é"), min_size=1), st.sampled_from(["-J", "-J\t", "--job-name=", "--job "]))
def test_any_value_can_be_written_in_a_directive(value, spelling):
    for written in (
        "".join("\\" + letter for letter in value),
        '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"',
    ):
        assert read(f"#!/bin/sh\r\n#SBATCH {spelling}{written} # why\r\n".encode()).options == {"job-name": value}


@quickly
@given(st.integers(1, 10**7), st.integers(1, 2**30))
def test_times_and_sizes_are_read_as_they_are_printed(minutes, megabytes):
    assert (
        option_values.minutes(times.format_duration(60 * minutes))
        == option_values.minutes(times.format_duration(60 * minutes - 59, True))
        == minutes
    )
    assert option_values.megabytes(columns.size(megabytes)) == megabytes


PIECES = [
    *"019-:,%_[]?+@=&/. \t\n\"'\\#*²\0\udcff",
    *(
        "now",
        "week",
        "pm",
        "999999999",
        "9" * 20,
        "0001-01-01",
        "afterok",
        "gpu",
        "G",
        "USR1",
        "all",
        "-n",
        "time=",
        "%j",
    ),
]


@quickly
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_any_text_is_read_or_refused_with_a_message(text):
    named = ("time", "mem", "gres", "gpus", "ntasks", "nodes", "dependency", "begin")
    parsers = [
        *(lambda name=name: (parse_resources({name: text}), parse_conditions({name: text})) for name in named),
        *(
            lambda parse=parse: option_values.read({"x": text}, "x", parse, None)
            for parse in (parse_array, option_values.minutes, option_values.hosts, option_values.warning)
        ),
        lambda: read(os.fsencode(f"#!/bin/sh\n#SBATCH {text}")),
        lambda: parse_export_file(os.fsencode(text), "f"),
        lambda: columns.parse_format(text, squeue.FIELDS),
        lambda: sacct_fields.parse_fields(text),
        lambda: records.parse_selection([text]),
        lambda: parse_allocation(f"slurm://?{text}"),
    ]
    for parse in parsers:
        with suppress(JobmeshError):
            parse()
    if "%" not in text and "\\" not in text:
        assert file_patterns.expand(text, {}) == text
