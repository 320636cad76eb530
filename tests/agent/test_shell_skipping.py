"""A line is run without its shell only where no one could tell."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobmesh import Cluster
from jobmesh.agent.keeper.shell import plain_words


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"ab  '''=%-+@:,./~#*$\"\\\n\t{}!^", "\xe9"]), max_size=12).map("".join))
def test_plain_words_are_the_shells_words(tail):
    line = b"show " + tail.encode()
    if (words := plain_words(line, {})) is not None:
        script = b'show() { printf "%s\\0" show "$@"; }; ' + line
        assert subprocess.run(["bash", "-c", script], capture_output=True).stdout.split(b"\0")[:-1] == words


def test_every_builtin_and_keyword_gets_the_shell():
    for word in subprocess.run(["bash", "-c", "compgen -b; compgen -k"], capture_output=True).stdout.split():
        assert plain_words(word + b" x", {}) is None, word


@pytest.mark.parametrize(
    ("line", "env", "stdout", "returncode"),
    [
        ("basename 'a b/c d'", {}, b"c d\n", 0),
        ("basename x", {"BASH_FUNC_basename%%": "() { echo function; }"}, b"function\n", 0),
        ("basename x", {"BASH_ENV": "./start-up"}, b"start-up\nx\n", 0),
        ("./no-hash-bang", {}, b"script\n", 0),
        ("A=1 printenv A", {}, b"1\n", 0),
        ("no-such-program", {}, b"", 127),
    ],
)
def test_lines_behave_as_in_the_shell(tmp_path, line, env, stdout, returncode):
    (tmp_path / "start-up").write_text("echo start-up")
    (tmp_path / "no-hash-bang").write_text("echo script")
    (tmp_path / "no-hash-bang").chmod(0o755)
    with Cluster() as cluster:
        assert cluster.spawn(line, env=env).result()[:2] == (returncode, stdout)
