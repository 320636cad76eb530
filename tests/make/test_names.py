"""A file name reaches its command as one word, whatever it holds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.builds import make, mariofile, read, refusal, write

NAMES = [
    "two  words",
    "it's",
    'say "x"',
    "new\nline",
    "*",
    "$(touch x)",
    "`touch x`",
    "a;touch x",
    "-n",
    "{}",
    "${TARGET}",
    "\\1\\",
    "#~!&",
    "é\udcff",
    "l" * 240,
]
EXPRESSIONS = {
    "${TARGET}": ["{}.out"],
    '"${TARGET}"': ["{}.out"],
    "'${TARGET}'": ["{}.out"],
    '"$(printf %s ${TARGET})"': ["{}.out"],
    "--to=${TARGET}.tmp": ["--to={}.out.tmp"],
    "${SOURCES}": ["{}.in", "shared"],
    '"${SOURCES[0]}"': ["{}.in"],
    "${MATCH.group(1)}": ["{}"],
    "${MATCH.groups()[0] + '.log'}": ["{}.log"],
    "${TARGET.replace('.out', '.x')}": ["{}.x"],
    "${os.path.splitext(TARGET)[0]}": ["{}"],
    "${' '.join('-i ' + source for source in SOURCES)}": ["-i", "{}.in", "-i", "shared"],
    "${shlex.quote(TARGET)}": ["{}.out"],
    "${words}": ["one", "two  three"],
    # From here on the template needs the real names.
    "${os.path.getsize(SOURCES[0])}": ["0"],
    "${TARGET[:-1]}": ["{}.ou"],
    "${' '.join(SOURCES)}": ["{}.in", "shared"],
    "${ words }": ["one", "two  three"],
}


@pytest.mark.parametrize("pasted", [False, True])
def test_each_name_is_one_argument(pasted):
    mariofile(
        "IMPORT_MODULES = os shlex\nwords = one 'two  three'\n[rule]\n(.*)\\.out: \\1.in shared\n"
        f"    printf '%s\\0' {' '.join(EXPRESSIONS)} > ${{TARGET}} # ${{TARGET}}\n"
    )
    write({"shared": "", **{f"{name}.in": "" for name in NAMES}})
    before, targets = set(os.listdir()), [f"{name}.out" for name in NAMES]
    if pasted:
        subprocess.run(["bash"], input=make("-n", "--explain", "--", *targets, text=False).stdout, check=True)
    else:
        make("--", *targets)
        assert make("-n", "--", *targets).stdout == ""
        make(*[f"--force={target}" for target in targets])
    assert set(os.listdir()) - before - {".jobmesh"} == set(targets)
    for name in NAMES:
        expected = [word.replace("{}", name) for words in EXPRESSIONS.values() for word in words]
        assert os.fsdecode(Path(f"{name}.out").read_bytes()).split("\0")[:-1] == expected


def test_an_ascii_locale_keeps_the_bytes():
    mariofile("é:\n    echo ${'ë'} > ${TARGET}; test -e good\n")
    env = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    write({"good": ""})
    make(env=env)
    os.remove("good")
    make("--force", "é", env=env, status=1)
    assert read("é") == "ë\n"
    assert "its last attempt did not finish" in make("-n", "--explain", env=env).stdout


def test_an_expression_sees_the_real_characters():
    mariofile("(.*):\n    echo ${TARGET.replace(' ', '_')} ${len(TARGET.split())} ${TARGET | n}\n")
    assert make("-n", "a b;c").stdout == "(\necho 'a_b;c' 2 a b;c\n)\n"


def test_a_name_is_one_word_of_the_shell_too():
    mariofile("SHELL = env NAME=${MATCH.group(1)} sh\n(.*)\\.out:\n    printenv NAME\n")
    assert make("it's a.out").stdout == "it's a\n"


def test_another_interpreter_gets_names_as_they_are_or_not_at_all():
    mariofile(f"SHELL = {sys.executable}\n(.*)\\.py:\n    if True:\n        open('${{TARGET}}', 'w').write('made')\n")
    make("a b.py")
    assert read("a b.py") == "made"
    assert "cannot be quoted for a SHELL that is no Bourne shell" in refusal("it's.py")


def test_a_command_may_be_longer_than_one_argument_can_be():
    write({f"in/{'n' * 200}{number}": "x" for number in range(800)})
    mariofile("IMPORT_MODULES = glob\nout: ${sorted(glob.glob('in/*'))}\n    cat ${SOURCES} > ${TARGET}\n")
    make()
    assert read("out") == "x" * 800


def test_spellings_of_one_file_are_one_target(tmp_path):
    mariofile(
        f"DEFAULT: a.x ./a.x {tmp_path}/a.x sub/../a.x\n[x]\n(.*)\\.x:\n    echo ran; echo ${{TARGET}} > ${{TARGET}}\n"
    )
    assert make().stdout == "ran\n"
    assert make("./a.x", f"{tmp_path}/a.x").stdout == ""
    shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-copy"))
    assert make("-n", "a.x", cwd=tmp_path.with_name(f"{tmp_path.name}-copy")).stdout == ""
