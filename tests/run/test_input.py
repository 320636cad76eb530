"""How `jobmesh run` reads its options and values, where it differs from GNU parallel or goes further."""

import os
import subprocess
from pathlib import Path

import pytest

from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.options import parse
from jobmesh.run.tasks import TaskMaker
from tests.support.processes import jobmesh, lines, peak_memory, start_jobmesh, wait_until

ODD_NAMES = ["a b", "it's", 'say "x"', "two\nlines", "*", "$(touch x)", "`touch x`", "-n", "{}", "${TARGET}", ""]


def planned(*arguments, **files):
    """The commands, and what is said about the input."""
    for name, data in files.items():
        Path(name).write_bytes(data)
    plan = TaskMaker(parse(arguments))
    return [task.line.decode() for task in plan.tasks(plan.values(lambda: 2))], plan.skipped()


@pytest.mark.parametrize("place", ["{}", '"{}"', "'{}'", '"$(printf %s {})"'])
def test_odd_names_are_one_argument_each_and_the_dry_run_says_the_same(place):
    arguments, names = ["-k", "-0", f"printf '<%s>' {place}"], "".join(f"{name}\0" for name in ODD_NAMES)
    expected = "".join(f"<{name}>" for name in ODD_NAMES)
    assert jobmesh("run", *arguments, input=names).stdout == expected
    pasted = jobmesh("run", "--dry-run", *arguments, input=names).stdout
    assert subprocess.run(["bash"], input=pasted, capture_output=True, text=True).stdout == expected
    assert os.listdir() == []


def test_a_quoted_value_stays_text_even_in_the_first_word():
    assert planned('"./{}"', "{}", ":::", "$(a)")[0] == ['"./\\$(a)" $(a)']


def test_a_value_that_cannot_stay_text_ends_the_run_after_those_before_it():
    done = jobmesh("run", "echo $(({} + 1))", ":::", "1", "a[$(touch x)]", "3", status=255)
    assert done.stdout == "2\n" and "arithmetic" in done.stderr and os.listdir() == []


def test_bytes_that_are_not_text_pass_through():
    assert jobmesh("run", "--tag", "echo", input=b"\xfe-\n", text=False).stdout == b"\xfe-\t\xfe-\n"


def test_a_list_as_windows_saves_it_reads_as_a_clean_one():
    done = jobmesh("run", "-k", "echo '<{}>'", input=b"\xef\xbb\xbfa\r\n\r\n \t\r\n b \r\nc", text=False)
    assert done.stdout == b"<a>\n< b >\n<c>\n" and done.stderr == b"jobmesh: skipped 2 blank lines\n"


def test_a_header_may_follow_blank_lines():
    table = b"\xef\xbb\xbf\r\nname,size\r\n\r\nx,1\r\n"
    assert planned("-C,", "--header", ":", "e {size} {name}", "::::", "t", t=table)[0] == ["e 1 x"]


@pytest.mark.parametrize("option", [["-d", r"\n"], ["-0"]])
def test_a_delimiter_keeps_every_byte(option):
    data = (b"\0" if option == ["-0"] else b"\n").join([b"\xef\xbb\xbfa\r", b"", b" "])
    assert planned(*option, "e", "::::", "f", f=data) == (["e '\ufeffa\r'", "e ''", "e ' '"], "")


@pytest.mark.parametrize("pairing", [["e", "::::", "f", "::::+", "g"], ["--link", "e", "::::", "f", "g"]])
@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (b"a\n\nb\n", b"1\n\n2\n", "skipped 2 blank lines"),
        (b"a\n\nb\n", b"1\n2\n", "skipped 1 blank line"),
        (b"a\nb\n", b"\n1\n\n2\n\n", "skipped 3 blank lines"),
        (b"a\n\nb\n", b"1\nx\n2\n", "skipped 1 blank line, and 1 pair that lacked a value"),
    ],
)
def test_blank_lines_leave_pairs_aligned(pairing, first, second, said):
    assert planned(*pairing, f=first, g=second) == (["e a 1", "e b 2"], said)


@pytest.mark.parametrize("header", [b"nmae,size", b"Name,NAME,size", b"name;size", b'"name",size'])
def test_a_column_that_was_meant_and_is_missing_is_named(header):
    with pytest.raises(JobmeshError, match="the header has no column 'name'"):
        planned("-C,", "--header", ":", "e {name} {size}", "::::", "t", t=header + b"\nx,1\n")


@pytest.mark.parametrize(
    "table",
    [
        b'name,size\n"a, ""b""\nc",1\n',
        b'\xef\xbb\xbf"NAME", Size \r\n,\r\n\r\n"a, ""b""\r\nc", "1"',
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(table):
    assert planned("--csv", "--header", ":", "e {size} {name}", "::::", "t", t=table)[0] == ["e 1 'a, \"b\"\nc'"]


@pytest.mark.parametrize("command", ["e {size} {name}", "e {2} {1}"])
@pytest.mark.parametrize(
    ("table", "said"),
    [
        (b'name;size\n"a;b";1,5\n', ""),
        (b"name\tsize\na;b\t1,5\n", ""),
        (b'\xef\xbb\xbfsep=;\r\nname;size\r\n"a;b";1,5\r\n', ""),
        (b'"sep=|"\nname|size\na;b|1,5\n', ""),
        (b'name,size\ra;b,"1,5"\r', ""),
        (b'Sizes\nname,size\na;b,"1,5"\n', "skipped 1 row above the header on line 2 of t"),
        (b'Sizes;\rof May;\r;\rname;size\r"a;b";1,5\r', "skipped 2 rows above the header on line 4 of t"),
    ],
)
def test_the_one_reading_that_gives_the_columns_is_taken(command, table, said):
    assert planned("--csv", "--header", ":", command, "::::", "t", t=table) == (["e '1,5' 'a;b'"], said)


def test_the_plain_reading_goes_first_and_other_sources_keep_their_headers():
    options = ["--csv", "--header", ":"]
    assert planned(*options, "e {a}", "::::", "t", t=b"a\na\nx;y\n")[0] == ["e a", "e 'x;y'"]
    assert planned(*options, "e {1} {x}", ":::", "n", "x", ":::", "x", "1")[0] == ["e x 1"]
    assert planned(*options, "e {b} {x}", "::::", "t", ":::", "x", "1", t=b"Title\na;b\n3;4\n")[0] == ["e 4 1"]
    assert planned(*options, "--tagstring", "{Size (MB)}", "e", "::::", "t", t=b"a;Size (MB)\n3;4")[0] == ["e 3 4"]
    for first in (b"sep=;", b"a;b"):
        assert planned(*options, "--skip-first-line", "e {b}", "::::", "t", t=first + b"\na;b\n3;4")[0] == ["e 4"]


@pytest.mark.parametrize("table", [b"Title\na,b\n1,2\na,b\n", b"x;a;b;\ta\tb\n"])
def test_a_table_that_has_two_readings_is_refused(table):
    with pytest.raises(JobmeshError, match=r"the columns of t may start at line \d with .*, or at line \d"):
        planned("--csv", "--header", ":", "e {a} {b}", "::::", "t", t=table)


def test_a_table_that_is_still_being_written_is_not_read_ahead():
    run = start_jobmesh("run", "--csv", "--header", ":", "echo {b}", stdin=subprocess.PIPE)
    print("a,b\n1,2", file=run.stdin, flush=True)
    assert run.stdout.readline() == "2\n"
    run.communicate(timeout=60)


@pytest.mark.parametrize(
    ("option", "table", "cause"),
    [
        ("-C,", b'a,1\n"b,c",2\n', "line 2 of t has a cell in quotes .* add --csv"),
        ("--csv", b"\na;1\n", "add --colsep ';'"),
        ("--csv", b'a,1\n"b,2\nc,3\n', "line 2 of t is not CSV: check its quotes"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(option, table, cause):
    with pytest.raises(JobmeshError, match=cause):
        planned(option, "e", "::::", "t", t=table)


def test_braces_in_quotes_need_name_no_column_and_an_empty_table_runs_nothing():
    assert planned("-C,", "--header", ":", "e {a} '{b}'", "::::", "t", t=b"a\n1\n")[0] == ["e 1 '{b}'"]
    assert planned("--csv", "--header", ":", "e {a}", "::::", "t", t=b"")[0] == []


def test_a_word_of_two_lines_is_one_value_if_a_file_has_that_name():
    assert planned("e", ":::", "a\nb", "c\nd", **{"c\nd": b""})[0] == ["e a", "e b", "e 'c\nd'"]


def test_options_come_from_the_configuration_a_profile_and_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PARALLEL_HOME", str(tmp_path))
    Path("config").write_bytes(b"\xef\xbb\xbf# it's mine\r\n-j 3\r\n\r\n\t--tagstring 'a b'\r\n")
    Path("far").write_text("-S far --tmux")
    assert (parse([]).jobs, parse([]).tagstring, parse(["--plain"]).jobs) == ("3", b"a b", "")
    monkeypatch.setenv("PARALLEL", "-j4")
    assert (parse([]).jobs, parse(["-j5"]).jobs) == ("4", "5")
    for name, cause in (("far", "far: GNU parallel's option --tmux .* add --plain"), ("near", "no profile")):
        with pytest.raises(JobmeshError, match=cause):
            parse(["-J", name])


def test_pairs_in_doubt_are_refused():
    with pytest.raises(JobmeshError, match="f and g have blank lines in different places"):
        planned("e", "::::", "f", "::::+", "g", f=b"a\n\nb\nc\n", g=b"1\n2\n\n3\n")


def test_a_long_source_is_repeated_from_the_disk():
    numbers = range(200_000)
    commands, _ = planned("e", ":::", "a", "b", "::::", "f", f=b"".join(b"%d\n" % n for n in numbers))
    assert commands == [f"e {letter} {n}" for letter in "ab" for n in numbers]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\nb\0c\n", "line 2 of f holds a NUL"),
        ("a\n".encode("utf-16"), "UTF-16"),
        (b"a\rb\r", "carriage"),
        (None, "limit of 16 MiB"),
    ],
)
def test_a_list_that_cannot_be_used_is_refused(data, cause):
    with pytest.raises(JobmeshError, match=cause):
        planned("e", "::::", "f", f=data or b"x" * (2**24 + 1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--tmux e", "option --tmux is not supported"),
        ("-kv e", "option -v is not supported"),
        ("--pipepart e ::: a", "takes no :::"),
        ("--pipepart -a . e", "needs a file that it can seek in"),
        ("--pipe --block -1 e", "without --pipepart"),
        ("--plus e {%(} ::: a", r"'\(' is not a regular expression"),
        ("--plus e {host} ::: a", "{host} is not supported"),
        ("--round e", "option --round is not supported"),
        ("--wat e", "no option --wat"),
        ("--tra e", "could be any of"),
        ("--tag=1 e", "takes no value"),
        ("-j", "needs a value"),
        ("-j many e", "-j: 'many' is not a number of slots"),
        ("-n -1 e", "-n: '-1' is not a number"),
        ("--memory 512 e", "500M or 4G"),
        ("--resource gpus e", "NAME=COUNT"),
        ("--block 0 e", "from 1 byte"),
        ("-C ( e", "not a regular expression"),
        ("--halt now e", "no rule"),
        ("--timeout soon e", "not a duration"),
        ("--detach --joblog log e", "--detach cannot be used with --joblog"),
        ("e {=s/a/b/=} ::: a", "Perl expressions are not supported"),
        ("e :::: missing", "cannot read missing: No such file"),
        ("e :::: .", "cannot read .: Is a directory"),
        ("e :::: - -", "twice"),
        ("--pipe e ::: a", "--pipe reads stdin"),
    ],
)
def test_what_is_refused_is_named(arguments, cause):
    with pytest.raises(JobmeshError, match=cause):
        planned(*arguments.split())


def test_a_refusal_is_one_line_and_status_255():
    done = jobmesh("run", "--tmux", "touch", ":::", "a", status=255)
    assert len(done.stderr.splitlines()) == 1 and done.stdout == "" and os.listdir() == []
    assert "--keep-order" in jobmesh("run", "--help").stdout


def test_endless_input_ends_quietly_with_a_closed_pipe():
    line = 'yes | jobmesh run echo | head -3; echo "${PIPESTATUS[1]}"'
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("y\ny\ny\n141\n", "")


@pytest.mark.parametrize("options", [[], ["--pipe"]])
def test_endless_input_takes_bounded_memory(options):
    with subprocess.Popen(["yes", "y" * 200], stdout=subprocess.PIPE) as source:
        run = start_jobmesh("run", "-j1", *options, "echo >>ran; sleep 0.2; :", stdin=source.stdout)
        wait_until(lambda: len(lines("ran")) >= 6)
        memory = peak_memory(run.pid)
        run.terminate()
        assert run.communicate(timeout=30)[1] == "" and run.returncode == 143
        source.kill()
    assert memory < 100 * 2**20


@pytest.mark.parametrize("options", [["echo"], ["--bar", "echo"], ["--pipe", "-N1", "cat"]])
def test_a_line_is_run_before_the_next_is_written(options):
    run = start_jobmesh("run", *options, stdin=subprocess.PIPE)
    for line in ("a\n", "b\n"):
        run.stdin.write(line)
        run.stdin.flush()
        assert run.stdout.readline() == line
    run.communicate(timeout=30)
    assert run.returncode == 0


def test_pipe_counts_empty_records():
    assert jobmesh("run", "-k", "--pipe", "-N2", "wc -l", input="\na\n\nb\n\n").stdout.split() == ["2", "2", "1"]
