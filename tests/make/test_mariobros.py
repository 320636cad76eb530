"""Builds each MarioFile with mariobros 0.4.4 and with jobmesh, and compares the files that they make."""

import importlib.util
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest

from tests.support.builds import make, tree, write
from tests.support.processes import missing


class Case(NamedTuple):
    mariofile: str
    made: str  # the names of all files that the build adds
    targets: tuple = ()
    files: tuple = ()
    status: int = 0  # ours; that of mariobros is always 0


CASES = {
    "top rule": Case(
        r"""
        greeting = hello
        out.txt: in.txt
            (echo ${greeting}; cat ${SOURCES}) > ${TARGET}
        """,
        "out.txt",
        ("out.txt",),
        (("in.txt", "world\n"),),
    ),
    "default goal and a diamond": Case(
        r"""
        DEFAULT: top
        [top]
        top: left right
            cat ${SOURCES} > ${TARGET}
        [side]
        (left|right): base
            sed s/x/${TARGET}/ ${SOURCES[0]} > ${TARGET}
        [base]
        base:
            echo x >> ${TARGET}
        """,
        "top left right base",
    ),
    "back-references and slices": Case(
        r"""
        [join]
        (.*)-(.*)-(.*).txt: \1.txt \2.txt \3.txt
            echo first ${SOURCES[0]} others ${SOURCES[1:]} last ${SOURCES[-1]} ${SOURCES[::-1]} > ${TARGET}
        """,
        "a-b-c.txt",
        ("a-b-c.txt",),
        (("a.txt", ""), ("b.txt", ""), ("c.txt", "")),
    ),
    "named groups and MATCH": Case(
        r"""
        [scale]
        (?P<name>[a-z]+)_x(\d+)\.out: \g<name>.in \g<2>0.in
            echo ${MATCH.group('name')} ${int(MATCH.group(2)) * 3} ${MATCH.groups()} ${SOURCES} > ${TARGET}
        """,
        "ab_x4.out",
        ("ab_x4.out",),
        (("ab.in", ""), ("40.in", "")),
    ),
    "the last section wins": Case(
        r"""
        (.*)\.(txt|log):
            echo top > ${TARGET}
        [special]
        early.txt:
            echo special > ${TARGET}
        [general]
        (.*)\.txt:
            echo general > ${TARGET}
        [more_special]
        late.txt:
            echo more special > ${TARGET}
        """,
        "early.txt late.txt late_txt other.log",
        ("early.txt", "late.txt", "late_txt", "other.log"),
    ),
    "a folder is kept on every source": Case(
        r"""
        [plot]
        plot-(.*): data-\1 style.cfg
            echo ${SOURCES} > ${TARGET}
        [plain]
        summary: style.cfg
            echo ${SOURCES} > ${TARGET}
        """,
        "run7/plot-a run7/summary",
        ("run7/plot-a", "run7/summary"),
        (("run7/data-a", ""), ("run7/style.cfg", "")),
    ),
    "a leading group swallows the folder": Case(
        r"""
        [compile]
        (.*)\.o: src/\1.c
            echo ${SOURCES} > ${TARGET}
        """,
        "lib/x.o",
        ("lib/x.o",),
        (("src/lib/x.c", ""), ("lib/keep", "")),
    ),
    "forward references and final globals": Case(
        r"""
        a = <${b}>
        b = ${c}${c}
        c = 1
        [show]
        b = local
        out:
            echo '${a}' ${b} ${c} > ${TARGET}
        """,
        "out",
        ("out",),
    ),
    "a section falls back to the globals": Case(
        r"""
        opts = -q
        level = 1
        name = global
        suffix = txt
        [show]
        before = ${level}
        level = 2
        after = ${level}
        opts = ${opts} -v
        name = local
        ${name}.${suffix}:
            echo x ${opts} ${before} ${after} ${name} > ${TARGET}
        """,
        "global.txt",
        ("global.txt",),
    ),
    "an expression gives many sources": Case(
        r"""
        years = ${range(2020, 2023)}
        DEFAULT: ${['y%s.csv' % year for year in years.split()]}
        [year]
        y(\d+).csv:
            echo ${MATCH.group(1)} of ${years} > ${TARGET}
        """,
        "y2020.csv y2021.csv y2022.csv",
    ),
    "control lines and blocks": Case(
        r"""
        [loop]
        out: a b
            <% total = sum(map(len, SOURCES)) %>
            % for source in SOURCES:
            % if loop.first:
            echo first ${source} >> ${TARGET}
            % else:
            echo then ${source.upper()} ${total} >> ${TARGET}
            % endif
            % endfor
        """,
        "out",
        ("out",),
        (("a", ""), ("b", "")),
    ),
    "imported modules": Case(
        r"""
        IMPORT_MODULES = os glob
        inputs = ${sorted(glob.glob('in/*.txt'))}
        [all]
        (.*)\.list: ${inputs}
            echo ${[os.path.basename(s) for s in SOURCES]} ${os.path.splitext(TARGET)[0]} > ${TARGET}
        """,
        "all.list",
        ("all.list",),
        (("in/b.txt", ""), ("in/a.txt", "")),
    ),
    "a module beside the file": Case(
        r"""
        [twice]
        IMPORT_MODULES = helpers
        out:
            echo ${helpers.twice(TARGET)} > ${TARGET}
        """,
        "out",
        ("out",),
        (("helpers.py", "def twice(text):\n    return text * 2\n"),),
    ),
    "a template reads a source that is made first": Case(
        r"""
        IMPORT_MODULES = os
        DEFAULT: last
        [last]
        last: sized
            cp ${SOURCES} ${TARGET}
        [sized]
        sized: count
            echo ${int(open(SOURCES[0]).read()) + 1} ${os.path.getsize(SOURCES[0])} > ${TARGET}
        [count]
        count:
            echo 41 > ${TARGET}
        """,
        "last sized count",
    ),
    "includes": Case(
        r"""
        # settings first
        include conf/site.ini

        who = main
        DEFAULT: a.txt b.txt c.log
        [overridden]
        mine = 2
        (.*)\.txt:
            echo new ${who} ${deep} ${kept} ${mine} > ${TARGET}
        """,
        "a.txt b.txt c.log",
        files=(
            (
                "conf/site.ini",
                "include deep.ini\nwho = site\n[overridden]\nkept = 1\nmine = 1\n(.*)\\.txt:\n\techo old > ${TARGET}\n"
                "[later]\nb.txt:\n\techo later ${who} > ${TARGET}\n",
            ),
            ("conf/deep.ini", "deep = yes\n[log]\n(.*).log:\n  echo ${who} > ${TARGET}\n"),
        ),
    ),
    "a repeated section": Case(
        r"""
        [one]
        x = 1
        y = 1
        old:
            echo old > ${TARGET}
        [one]
        y = 2
        new:
            echo ${x} ${y} > ${TARGET}
        """,
        "new",
        ("new",),
    ),
    "shells": Case(
        r"""
        SHELL = bash -e
        DEFAULT: strict lax other
        [strict]
        strict:
            false
            echo reached > ${TARGET}
        [lax]
        SHELL = /bin/bash
        lax:
            false
            echo $0 {1..3} > ${TARGET}
        [other]
        SHELL = ${'/bin/sh' if TARGET == 'other' else 'false'}
        other:
            echo $0 > ${TARGET}
        """,
        "lax other",
        status=1,
    ),
    "shell text stays as written": Case(
        r"""
        tool = tr a-z A-Z | rev
        quoted = "two  words"
        [text]
        out: in
            word=$(cat ${SOURCES} | ${tool})
            for n in 1 2; do
                echo "$word $n $MARIO_TEST" ${quoted} `echo 100%`
            done > ${TARGET}
            echo "a
              b" c\
            d "${SOURCES} -> ${TARGET}" >> ${TARGET}
        """,
        "out",
        ("out",),
        (("in", "abc\n"),),
    ),
    "comments and continued values": Case(
        r"""
        # a comment
        words = one   # the first
            two
            three
        url=http://example.invalid/a:b
        note=see: this

        [list]
        out:   # no sources
            echo ${words.split()} ${url} ${note} \  # goes on
                more > ${TARGET}   # isn't ${undefined}
        """,
        "out",
        ("out",),
    ),
    "independent rules go on after a failure": Case(
        r"""
        DEFAULT: after-bad after-good
        [after]
        after-(.*): \1
            cp ${SOURCES} ${TARGET}
        [bad]
        bad:
            exit 3
        [good]
        good:
            echo fine > ${TARGET}
        """,
        "good after-good",
        status=1,
    ),
    "an existing file needs no sources": Case(
        r"""
        [convert]
        (.*)\.csv: \1.raw
            cp ${SOURCES} ${TARGET}
        [unpack]
        (.*)\.raw: \1.raw.raw
            cp ${SOURCES} ${TARGET}
        [join]
        both: given.csv made.csv
            cat ${SOURCES} > ${TARGET}
        """,
        "both made.csv",
        ("both",),
        (("given.csv", "given\n"), ("made.raw", "raw\n")),
    ),
    "rules that convert both ways": Case(
        r"""
        DEFAULT: a.csv a.tsv b.csv b.tsv
        [to_tsv]
        (.*)\.tsv: \1.csv
            tr , '\t' < ${SOURCES} > ${TARGET}
        [to_csv]
        (.*)\.csv: \1.tsv
            tr '\t' , < ${SOURCES} > ${TARGET}
        """,
        "a.tsv b.csv",
        files=(("a.csv", "1,2\n"), ("b.tsv", "3\t4\n")),
    ),
    "priority with one worker": Case(
        r"""
        DEFAULT: low high middle
        [low]
        priority = 1
        low:
            echo ${TARGET} | tee -a order > ${TARGET}
        [high]
        priority = 9
        high: needed
            echo ${TARGET} | tee -a order > ${TARGET}
        [middle]
        priority = 5
        middle:
            echo ${TARGET} | tee -a order > ${TARGET}
        [needed]
        needed:
            echo ${TARGET} | tee -a order > ${TARGET}
        """,
        "low high middle needed order",
        ("--workers", "1"),
    ),
    "resources, a time limit and a disabled rule": Case(
        r"""
        DEFAULT: wide uses-off uses-there
        [wide]
        RESOURCES_cpus = 12
        worker_timeout = 100
        disabled = 0
        wide:
            echo ${RESOURCES_cpus} > ${TARGET}
        [off]
        disabled = 1
        (off|there):
            echo made > ${TARGET}
        [uses]
        uses-(.*): \1
            cp ${SOURCES} ${TARGET}
        """,
        "wide",
        files=(("luigi.cfg", "[resources]\ncpus = 16\n"), ("there", "given\n")),
        status=1,
    ),
    "folders and a target that is no file": Case(
        r"""
        [check]
        check: out/a.txt unpacked
            cat out/a.txt unpacked/inner > checked
        [folder]
        out:
            mkdir ${TARGET}
        [inside]
        (.*)/a.txt: \1
            echo a > ${TARGET}
        [unpack]
        unpacked:
            mkdir ${TARGET} && echo inner > ${TARGET}/inner
        """,
        "checked out/a.txt unpacked/inner",
        ("check",),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_files_are_made(name, tmp_path, monkeypatch):
    if importlib.util.find_spec("mariobros") is None:
        missing("mariobros")
    case = CASES[name]
    given = {"mario.ini": textwrap.dedent(case.mariofile), **dict(case.files)}
    for side in ("theirs", "ours"):
        write({f"{side}/{path}": text for path, text in given.items()})
    monkeypatch.setenv("MARIO_TEST", "from the caller")
    mario = [
        sys.executable,
        "-c",
        "import multiprocessing as m; m.set_start_method('fork'); from mariobros.cli import main; main()",
        "--local-scheduler",
        *case.targets,
    ]
    subprocess.run(mario, cwd="theirs", check=True, capture_output=True)
    make("--local-scheduler", *case.targets, cwd="ours", status=case.status)
    theirs = tree(tmp_path / "theirs")
    assert sorted(theirs.keys() - given.keys()) == sorted(case.made.split())
    assert tree(tmp_path / "ours") == theirs
    if not case.status and name != "folders and a target that is no file":
        assert make("-n", *case.targets, cwd="ours").stdout == ""
