"""With the default shell, a failing line or pipeline stage fails its rule."""

import os
import subprocess

import pytest

from jobmesh.make.shell.failure_checks import strict
from tests.support.builds import make, mariofile, read, reasons


def bash(script):
    done = subprocess.run(["/bin/bash", "-c", script], capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("cat missing > ${TARGET}\n    echo end >> ${TARGET}", "cat missing > out"),
        ("cat missing | gzip > ${TARGET}", "cat missing"),
        ("cat missing | gzip > ${TARGET} # " + "long " * 30_000, "cat missing"),
    ],
    ids=["line", "stage", "too long for an argument"],
)
def test_the_rule_fails_and_names_the_command(command, named):
    mariofile(f"out:\n    {command}\n")
    errors = make(status=1).stderr
    assert f"jobmesh: `{named}` failed with status 1\njobmesh: mario.ini:1: out failed on local" in errors
    assert not os.path.exists("out") and list(reasons()) == ["out"]


@pytest.mark.parametrize("shell", ["/bin/bash", "sh"])
def test_a_rule_that_sets_its_shell_gets_just_that(shell):
    mariofile(f"SHELL = {shell}\nout:\n    false\n    cat missing | wc -l > ${{TARGET}}\n")
    make()
    assert read("out") == "0\n"


def test_the_checks_are_no_part_of_a_targets_record():
    rule = "out:\n    yes | head -1 > ${TARGET}\n    echo end >> ${TARGET}\n"
    mariofile("SHELL = /bin/bash\n" + rule)
    make()
    mariofile(rule)
    assert reasons() == {}
    make("--force", "out")
    assert read("out") == "y\nend\n"


@pytest.mark.parametrize(
    "script",
    [
        "cat missing; echo",
        "true | cat missing | cat",
        "cat missing |& cat",
        "cat missing |\n  cat # a comment",
        "cat missing && echo",
        "true && cat missing | cat && echo",
        "[ -d . ] && cat missing && echo",
        "false || cat missing",
        "cat missing | cat || cat missing",
        "(cat missing; echo) | cat",
        "{ cat missing | cat; } > out 2>/dev/null",
        "exec 2>log; cat missing",
        "for n in 1 2; do cat missing; echo; done | cat",
        "for ((n = 0; n < 2; n++)) do cat missing; done",
        "echo a | while read line; do cat missing; true; done",
        "if false; then :; elif true; then cat missing; :; else :; fi",
        "case a in b|c) ;; (a) cat missing; :;; esac",
        "text=$(cat missing | cat)",
        'echo "$(cat missing | wc -l)"',
        "echo `cat missing`",
        "sort <(cat missing)",
        "f() { cat missing; echo; }; f",
        "function g { cat missing | cat; }\nf() (g; echo)\nf > out",
        "cat missing & true & wait",
        "set +e; false; set -e; true; set +e; (set -e; true); false; set -o errexit; cat missing | cat",
        "(set +e; false; true); cat missing",
        "cat <<EOF | cat missing\n)'\nEOF",
        "cat missing\ntrap 'echo $?' EXIT",
        "set -u; IFS=1; time cat missing | cat",
    ],
)
def test_a_failure_is_found_wherever_it_stands(script):
    status, output, errors = bash(strict(f"{script}\necho went on".encode()))
    assert status == 1 and "went on" not in output
    assert errors.count("jobmesh: ") == errors.count("jobmesh: `cat missing` failed with status 1") == 1


@pytest.mark.parametrize(
    "line", ["test -e missing", "[[ -e missing ]]", "! true", "(exit 1)", "{ echo; } > no/folder", "((1 > 2))"]
)
def test_a_line_that_asserts_may_fail(line):
    assert bash(strict(f"{line}\necho went on".encode()))[:2] == (1, "")


def test_a_script_that_tests_a_pipeline_sees_its_failed_stage():
    script = b"cat missing | cat || echo $?; if cat missing | cat; then echo good; else echo bad; fi"
    assert bash(strict(script))[:2] == (0, "1\nbad\n")


def test_what_cannot_be_followed_is_strict_all_the_same():
    assert bash(strict(b"coproc { :; }\ncat missing | cat\necho went on"))[:2] == (1, "")
    status, _, errors = bash(strict(b"echo\nif then"))
    assert status == 2 and "line 2: syntax error" in errors


@pytest.mark.parametrize(
    "script",
    [
        "yes | head -1",
        "yes | head -1 && echo good || echo bad",
        "if seq 999999 | grep -q 1; then echo found; fi",
        "! seq 999999 | grep -q 1 || echo found",
        "first=$(yes | cat | head -1); echo $first",
        "{ yes | cat; yes; touch after; } | head -1; ls after",
        "head -1 <(yes; true); echo",
        "diff <(echo a) <(echo b) | grep -q a && echo differs",
        "false || true; false && echo no || echo yes",
        "(false; echo on) || true",
        "[ -e missing ] && echo there; [[ a = b || ! -d . ]] && echo; ((0)) && echo; echo on",
        "grep -sq a missing && echo there; command -v absent >/dev/null && echo there; echo on",
        "for n in 1 2; do [ $n = 1 ] && echo $n; done | cat; (test -e missing && echo); echo on",
        "echo a; test -e missing && echo there",
        "if true; then test -e missing && echo there; fi",
        '[ -z "$(false)" ] && echo empty',
        "false; echo $?; false\nif [ $? = 1 ]; then echo one; fi; false; (($? == 1))",
        "false | true; echo ${PIPESTATUS[0]} ${PIPESTATUS[1]}",
        "set +e; false; echo on; set +o pipefail; false | true; echo $?",
        "echo 'false; echo sourced' > library; . ./library; echo on",
        "f() { false; echo in; }; if f; then echo yes; fi; f",
        "f() { echo a | cat; }; export -f f; bash -c f",
        "n=0; ((n++)); ((n = 0)); echo $n $((1 | 2)) $(( (1 << 2) + $(echo 1) ))",
        "echo last; echo $_",
        "echo text > file; echo $(< file) $( <file)",
        "sleep 60 & kill $!; wait; echo on",
        "trap 'echo bye' EXIT; echo a | cat",
        "echo 'a | b; c' \"d && $(echo \"e ) f\")\" $'g\\' | h' i\\|j ${none:-k; l | \"}\"} m#n # o | '",
        "cat <<-'EOF' | cat; cat <<B\n\ta | b; $(c\n\tEOF\nd; e \\\nB\nB\necho on",
        'text="$(cat <<EOF\na | b\nEOF\n)"; echo "$text"; cat <<< "c; d"',
        'text=$(cat <<EOF\na\nEOF\necho b\n); echo "$text"',
        "list=(a 'b c' # comment )\n d); list+=(e); echo ${#list[@]} {1..2} } done",
        "shopt -s extglob\ncase ab in @(a|b)b) echo one;& c) echo two;;& *) echo three;; esac",
        "echo $(case a in a) echo one;; esac)",
        "[[ a =~ ^(a|b)$ && ( 1 < 2 ) ]]; echo ${BASH_REMATCH[1]}",
        "((echo a); (echo b)) | cat; echo `echo \\`echo c\\` | cat`",
        "echo a \\\n  b |\n\n cat &&\n echo $LINENO 2>&1 >&2 &>/dev/stdout",
        "for n\ndo :; done; until true; do :; done; while false; do :; done; echo on; exit 3",
    ],
)
def test_what_has_no_failure_runs_as_in_plain_bash(script):
    checked = strict(script.encode())
    assert not checked.startswith(b"set -e"), "it was not understood"
    assert bash(checked) == bash(script)


@pytest.mark.parametrize("script", [b"cp a b", b"sort 'a;b' > c", b"make 2>&1"])
def test_a_lone_command_is_left_as_it_is(script):
    assert strict(script) == script
