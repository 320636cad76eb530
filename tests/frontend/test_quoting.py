import random
import subprocess

import pytest

from jobmesh.frontend.quoting import fill, quote
from jobmesh.protocols.errors import JobmeshError

# Each prints its value between angle brackets.
PLACES = [
    "printf '<%s>' @",
    "printf '<%s>' \"@\"",
    "printf '<%s>' '@'",
    "printf %s \"<\"@'>'",
    "printf '<%s>' \\@",
    "x=; printf '<%s>' $x@",
    "x=; printf '<%s>' \"$x@\"",
    "printf '<%s>' @>&1",
    "printf %s \"$(printf '<%s>' @)\"",
    'printf %s "$(printf %s "$(printf \'<%s>\' "@")")"',
    "x=`printf '<%s>' @`; printf %s \"$x\"",
    "x=`printf '<%s>' '@'`; printf %s \"$x\"",
    'x=`printf \'<%s>\' "@"`; printf %s "$x"',
    "printf %s \"`printf '<%s>' @`\"",
    'x=`y=\\`printf \'<%s>\' @\\`; printf %s "$y"`; printf %s "$x"',
    "printf %s \"$(case a in a) printf '<%s>' @;; esac)\"",
    'printf %s "$(case a in (a) :;; esac)<@>"',
    'printf %s "$(: case)<@>"',
    'printf %s "$( (:) )<@>"',
    "printf '<%s>' ${unset:-@}",
    "printf '<%s>' \"${unset:-@}\"",
    'printf \'<%s>\' "${unset:-"@"}"',
    ": $((1 << (2))) ${#x} a#b $#; printf '<%s>' @",
    ": # it's @\nprintf '<%s>' @",
    ": \\' \"'\" '\"'; printf '<%s>' @",
    "cat <<END\n<@>\nEND",
    "cat <<'END'\n<@>\nEND",
    "x=; cat <<END\n<$x@>\nEND",
    "cat <<END\n$(printf '<%s>' \"@\")\nEND",
    ": <<-A <<B\n\tit's\n\tA\n\"\nB\nprintf '<%s>' @",
]
BASH_PLACES = ["printf '<%s>' $'@'", ": $'\\''; printf '<%s>' @", "cat <(printf '<%s>' @)", "cat <<<'<@>'"]
PARTS = [*"'\"\\`$ \n*!#;(){}~&|=é", "$(touch x)", "`touch x`", "a", "1", "-n", "${HOME}", "\\\n"]


def values():
    chance = random.Random(1)
    return ["", *PARTS, *("".join(chance.choices(PARTS, k=chance.randint(2, 6))) for _ in range(25))]


def filled(place, value):
    return fill(place.encode().split(b"@"), [value.encode()] * place.count("@"))


@pytest.mark.parametrize(
    ("shell", "place"), [(shell, p) for shell in ("bash", "sh") for p in PLACES] + [("bash", p) for p in BASH_PLACES]
)
def test_a_value_stays_text(shell, place, tmp_path):
    script = b"".join(filled(place, value) + b"\nprintf '\\0'\n" for value in values())
    done = subprocess.run([shell, "-c", script], capture_output=True)
    assert done.stderr == b""
    assert [text.removesuffix("\n") for text in done.stdout.decode().split("\0")[:-1]] == [f"<{v}>" for v in values()]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("echo $((@ + 1))", "a[$(touch x)]"),
        ("((@))", "$(touch x)"),
        ("echo ${x:@}", "a[$(touch x)]"),
        ("echo $@", "(touch x)"),
        ('echo "$@"', "(touch x)"),
        ("cat <<END\n@\nEND", "END\ntouch x"),
        ("cat <<'END'\nE@\nEND", "ND\ntouch x"),
        ("cat <<-END\n\t@\n\tEND", "a\n\tb"),
        ("cat <<END\n$(echo @)\nEND", "a\\\nb"),
        ("cat <<@\na\n", "END"),
    ],
)
def test_a_value_that_cannot_stay_text_is_refused(place, value):
    with pytest.raises(JobmeshError, match="would not stay text"):
        filled(place, value)


def test_plain_values_are_left_as_they_are():
    assert filled("echo @ \"@\" '@' $((@ + 1))", "12") == b"echo 12 \"12\" '12' $((12 + 1))"
    assert quote(b"it's") == b"'it'\"'\"'s'"


def test_nesting_is_limited():
    with pytest.raises(JobmeshError, match="deep"):
        filled("$(" * 5000 + " @", "a")
