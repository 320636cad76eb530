"""`jobmesh run` beside GNU parallel: the same stdout, files and exit status."""

import os
import random
import shlex
from pathlib import Path

import pytest

from tests.support.parallel import assert_same

TEXT = Path(__file__).with_name("run_lines.txt").read_text()
LINES = [line for line in TEXT.splitlines() if line and not line.startswith("#")]
SEEDS = int(os.environ.get("JOBMESH_TEST_SEEDS", "15"))

VALUE_PARTS = [*"ab1./ '\"$*;\\-é", ".gz", "dir/", "{}", "$(id)"]
FIELDS = ["{}", "{.}", "{/}", "{//}", "{/.}", "{#}", "{1}", "{2}", "{2.}", "{1/}", "{-1}", "{3//}"]


@pytest.mark.parametrize("line", LINES)
def test_a_line(line, tmp_path):
    assert_same(line, tmp_path)


def random_values(chance):
    def value():
        return "".join(chance.choices(VALUE_PARTS, k=chance.randint(1, 4))).strip() or "v"

    words = [":::", *(value() for _ in range(chance.randint(1, 5)))]
    for _ in range(chance.randint(0, 2)):
        words += [chance.choice([":::", ":::+"]), *(value() for _ in range(chance.randint(1, 3)))]
    return words


def random_command(chance):
    options = ["-k", f"-j{chance.randint(1, 4)}"]
    options += chance.choice([[], [], ["-n2"], ["-N2"], ["-N3"], ["-m"], ["-X"], ["-L2"], ["-X", "-n3"]])
    options += chance.choice([[], [], ["--tag"], ["--tagstring", "{1}:{/}"], ["-q"], ["--colsep", "/"]])
    options += chance.choice([["--dry-run"], ["--dry-run"], ["--joblog", "log"]])
    sources = random_values(chance)
    if "-n3" in options:  # GNU parallel spreads a full last batch only if paired sources end together.
        sources = [":::" if word == ":::+" else word for word in sources]
    if ":::+" not in sources and chance.random() < 0.3:
        options.append("--link")
    words = ["".join(chance.choices([*FIELDS, "x", "_", ".y"], k=chance.randint(1, 3))) for _ in range(3)]
    return shlex.join(["P", *options, "echo", "=", *words[: chance.randint(0, 3)], *sources])


def random_pipe(chance):
    # No record is empty: GNU parallel does not count an empty one at the start of a block.
    data = "".join(chance.choices(["a", "bc", "d\n", "e\n>f", ">g", "h,"], k=chance.randint(0, 40)))
    options = chance.choice([[], ["--recend", ","], ["--recstart", ">"], ["--recend", "\\n", "--recstart", ">"]])
    options += chance.choice([["--block", str(chance.randint(12, 40))], [f"-N{chance.randint(2, 5)}"]])
    return f"printf %s {shlex.quote(data)} | {shlex.join(['P', '-k', '--pipe', *options, 'cat; echo ={#}'])}"


def random_halt(chance):
    rule = f"{chance.choice(['now', 'soon'])},{chance.choice(['fail', 'success', 'done'])}="
    rule += chance.choice(["1", "2", "3", "20%", "50%", "75%"])
    statuses = " ".join(chance.choices("0034", k=chance.randint(1, 8)))
    return f"P -j1 --halt {rule} 'echo {{#}}; exit {{}}' ::: {statuses}"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_line(seed, tmp_path):
    make = [random_command, random_command, random_command, random_pipe, random_halt][seed % 5]
    assert_same(make(random.Random(seed)), tmp_path)
