"""Reading MarioFiles, and what is refused before anything runs."""

import os
import subprocess
from pathlib import Path

import pytest

from jobmesh.make.mariofile import reader
from jobmesh.make.planning.graph import Graph
from jobmesh.make.planning.plan import BuildPlan, render
from jobmesh.make.planning.resources import demands
from jobmesh.make.planning.rules import RuleSet
from jobmesh.protocols.errors import JobmeshError
from tests.support.builds import make, mariofile, reasons, refusal, tree, write


def commands(*goals):
    plan = BuildPlan(Graph(RuleSet(reader.read("mario.ini")), {}, goals, ()), "build")
    return {file.name: os.fsdecode(render(file)) for file in plan.targets}


def output(text, goal="out"):
    mariofile(text)
    return subprocess.run(["bash", "-c", commands(goal)[goal]], check=True, capture_output=True, text=True).stdout


def test_a_hash_and_a_blank_line_are_part_of_a_command():
    text = """
        script = sed 's#a#b#' # a comment
        link = http://example.invalid/#top
        [rule]  # a comment
        out:
            set -- 1 2; echo $#

            # nothing
        # nothing either
            echo a | ${script}
            echo "x # ${TARGET}" ${link} # ${undefined}
    """
    assert output(text) == "2\nb\nx # out http://example.invalid/#top\n"


def test_a_here_document_ends_at_its_indented_terminator():
    text = """
        out:
            cat <<END
            #!/bin/sh
            ## ${TARGET.upper()}

              two in
            END
            echo a\\
            b
    """
    assert output(text) == "#!/bin/sh\n## OUT\n\n  two in\na b\n"


@pytest.mark.parametrize(
    ("line", "target", "sources"),
    [
        ("year=2020/out: in", "year=2020/out", "in"),
        ("year=(\\d+): in\\1", "year=7", "in7"),
        ("(?=a)(.*)\\.x: \\1", "ab.x", "ab"),
        ("(?:a|b)\\.x:in", "b.x", "in"),
        ("(?i)OUT: in", "out", "in"),
        ("^out$: in", "out", "in"),
        ("[a-z]+[0-9]: in", "a1", "in"),
        ("out: ${sorted(['b', 'a'], key=lambda name: name)[:1]}", "out", "a"),
        ("out: at-12:30 https://host/a#b", "out", "at-12:30 https://host/a#b"),
        ("out: a \\\n  b\\ # c\n  d", "out", "a b d"),
        ("at-12:30: in", "at-12:30", "in"),
    ],
)
def test_rule_lines(line, target, sources):
    mariofile(f"{line}\n\techo ${{SOURCES}}\n")
    assert RuleSet(reader.read("mario.ini")).find(target).sources(target) == tuple(sources.split())


def test_a_pattern_matches_whole_names_and_has_a_match_in_a_folder():
    mariofile("[empty]\n[pet]\n(cat)|dog:\n  echo ${MATCH.group(0)}\n")
    rules = RuleSet(reader.read("mario.ini"))
    assert not any(map(rules.find, ["catalog", "hotdog", "folder/", "cat\n"]))
    assert commands("pets/cat") == {"pets/cat": "echo cat"}


def test_an_included_top_rule_stands_unless_it_is_replaced():
    write({"site.ini": "DEFAULT:\n  echo site\n", "mario.ini": "include site.ini\nx = 1\n"})
    assert commands("DEFAULT") == {"DEFAULT": "echo site"}
    mariofile("include site.ini\nDEFAULT:\n  echo main\n")
    assert commands("DEFAULT") == {"DEFAULT": "echo main"}


def test_a_global_module_beside_the_file_is_found_and_a_dry_run_touches_nothing():
    write({"tools.py": "NAME = 'deep/er/out'\n"})
    mariofile("IMPORT_MODULES = tools os.path\n${tools.NAME}:\n  echo ${os.path.basename(TARGET)} > ${TARGET}\n")
    assert make("-n").stdout == "mkdir -p -- deep/er\necho out > deep/er/out\n"
    assert sorted(os.listdir()) == ["mario.ini", "tools.py"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " \t\n\n"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("    ", "\xa0\xa0 \xa0"),
        str.rstrip,
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    Path("site.ini").write_bytes(saved("word = é\n").encode())
    Path("mario.ini").write_bytes(saved("include site.ini\n[one]\nout:\n    echo ${word} > ${TARGET}\n").encode())
    assert commands("out") == {"out": "echo é > out"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\nnonsense\n", "mario.ini:2: 'nonsense' is neither"),
        ("x := 1\n", "mario.ini:1: write `=`"),
        ("\n\n  echo\n", "mario.ini:3: this line is indented"),
        ("[a]\n  x = 1\n", "mario.ini:2: this line is indented"),
        ("[two words]\n", "mario.ini:1: a header is"),
        ("[a] b\n", "mario.ini:1: a header is"),
        ("out:\n  true\n\nother:\n", "mario.ini:4: a section has one rule"),
        ("x = 1\ninclude site.ini\n", "mario.ini:2: an include must stand above"),
        ("include absent.ini\n", "mario.ini:1: cannot read absent.ini: No such file"),
        ("include loop.ini\n", "loop.ini:2: the includes form a cycle: mario.ini -> loop.ini -> mario.ini"),
        ("a = ${b}\nb = ${c}\nc = ${b}\n", "mario.ini:2: the variables form a cycle: b -> c -> b"),
        ("a = ${b}\nb = ${c.upper()}\n", "mario.ini:2: c is not defined"),
        ("a = ${1 / 0}\n", "mario.ini:1: ZeroDivisionError"),
        ("out:\n  true\n  echo ${HOME}\n", "mario.ini:3: HOME is not defined; for the shell's variable write $HOME"),
        ("out:\n  true\n  echo ${1 +}\n", "mario.ini:3: .*invalid syntax"),
        ("out:\n  echo ${TARGET\n", "mario.ini:2: Expected"),
        ("out:\n  echo ${SOURCES[0]}\n", r"mario.ini:2: IndexError.*\(in the command for out\)"),
        ("out:\n  echo ${chr(0)}\n", "mario.ini:2: a command cannot hold a NUL"),
        ("out: ${chr(0xD800)}\n", "mario.ini:1: UnicodeEncodeError"),
        ("IMPORT_MODULES = absent_module\n", "mario.ini:1: cannot import absent_module"),
        ("a(.txt: a\n", r"mario.ini:1: the target a\(.txt is no regular expression"),
        ("*.txt: a\n", r"mario.ini:1: a target is a regular expression: for \* write \(\.\*\)"),
        ("%.o: %.c\n", r"mario.ini:1: a target is a regular expression: for % write \(\.\*\)"),
        ("o%: src/%.c\n", r"no rule makes out \(the target at mario.ini:1 is a regular expression: for % write"),
        ("out: *.c\n", r"out needs \*.c, which .* \(sources are not expanded"),
        ("out in:\n", r"no rule makes out \(the rule at mario.ini:1 has one target"),
        ("[out]\nfile:\n", r"no rule makes out \(\[out\] is a section, and its target is file"),
        (".PHONY: out\nout:\n", "mario.ini:1: leave .PHONY out"),
        ("out:\n  echo ${target}\n", "mario.ini:2: target is not defined; write TARGET"),
        ("out: ${TARGET}.in\n", "mario.ini:1: TARGET is not defined; only a command and SHELL"),
        ("out:\n  echo ${input}\n", "mario.ini:2: input is not defined"),
        ("DIR = a\nout:\n  true\n  ls $(DIR)/b\n", r"mario.ini:4: $\(DIR\) would run a program DIR; .* write $\{DIR\}"),
        ('out:\n  touch "$(TARGET)"\n', "mario.ini:2: .* would run a program TARGET"),
        ("out: s3://bucket/in\n", "mario.ini:1: s3://bucket/in is in S3"),
        ("out: https://host/in\n", "mario.ini:1: out needs https://host/in, which"),
        ("(out): \\2\n", "mario.ini:1: in the sources: invalid group reference"),
        ("(x?)out: \\1\n", "mario.ini:1: a source of out is empty"),
        ("[a]\npriority = high\nout:\n", "mario.ini:2: priority must be a whole number"),
        ("RESOURCES_x = -1\nout:\n", "mario.ini:1: RESOURCES_x must be a whole number"),
        ("SHELL = 'sh\nout:\n  true\n", "mario.ini:1: in SHELL: No closing quotation"),
        ("other:\n", "no rule makes out"),
        ("out: a\n[a]\na: b\n  true\n", "mario.ini:3: a needs b, which does not exist and has no rule"),
        ("out: a\n[a]\na: b\n[b]\nb: a\n", "mario.ini:3: the rules form a cycle: a -> b -> a"),
        ("(.*): \\1.in\n  true\n", "mario.ini:1: the chain .* no end.* 1000: out -> out.in -> out.in.in"),
        ("(.*): \\1.a \\1.b\n  true\n", "mario.ini:1: the chain of pattern rules has no end"),
        ("(.*): \\1\\1\n  true\n", "mario.ini:1: the chain of pattern rules has no end"),
        ("out:\0\n", "mario.ini holds NUL bytes"),
    ],
)
def test_mistakes_are_named(text, message):
    write({"mario.ini": text, "loop.ini": "\ninclude mario.ini\n"})
    with pytest.raises(JobmeshError, match=message.replace("$", r"\$")):
        commands("out")


def test_a_substitution_is_left_alone_unless_it_can_only_be_a_mistake():
    text = """
        date = ${'$(date)'}
        n = 1
        f = 2
        out:
            f() { echo f; }
            echo x | awk -v n=1 '{print $(n)}'; echo $(f) $((n + 1)) \\$\\(n\\) # $(n)
            test -n "$(date)"
    """
    assert output(text) == "x\nf 1 $(n)\n"


def capped(*arguments):
    """A dry run with 512 MiB and 10 s of CPU."""
    limits = ["prlimit", f"--as={2**29}", "--cpu=10"]
    return subprocess.run([*limits, "jobmesh", "make", "-n", *arguments], capture_output=True, text=True)


def test_the_limit_on_includes():
    write({f"{n}.ini": f"include {n + 1}.ini\ninclude {n + 1}.ini\n" for n in range(33)} | {"33.ini": "x = 1\n"})
    assert "x" in reader.read("1.ini")["DEFAULT"].variables
    assert capped("-f", "0.ini").stderr == "jobmesh: 32.ini:1: includes are nested deeper than the limit of 32\n"


def test_a_file_is_placed_where_it_is_first_included_and_counts_where_it_is_last():
    write(
        {"a.ini": "x = a\n[first]\nout:\n  a\n", "b.ini": "include a.ini\nx = b\n[second]\ny = 1\n[first]\nout:\n  b\n"}
    )
    mariofile("include b.ini\ninclude a.ini\n")
    assert reader.unparse(reader.read("mario.ini")) == "x = a\n\n[first]\nout:\n  a\n\n[second]\ny = 1\n"


def test_including_a_file_again_costs_nothing_for_its_sections(monkeypatch):
    write({"common.ini": "".join(f"[common{n}]\nx = 1\n" for n in range(200))})
    write({f"{n}.ini": f"include common.ini\n[own{n}]\nx = 1\n" for n in range(200)})
    mariofile("".join(f"include {n}.ini\n" for n in range(200)))
    merges, merge = [], reader._merge
    monkeypatch.setattr(reader, "_merge", lambda *arguments: merges.append(merge(*arguments)))
    assert len(reader.read("mario.ini")) == 401 and len(merges) < 2000


def test_the_limit_on_size():
    Path("mario.ini").write_bytes(b"out:\n  true\n".rjust(16 * 2**20, b"#").replace(b"#out", b"\nout"))
    assert capped().stdout == "true\n"
    for size in (16 * 2**20 + 1, 2**33):
        os.truncate("mario.ini", size)
        assert capped().stderr == "jobmesh: mario.ini is larger than the limit of 16 MiB\n"


def test_the_limit_on_chains_holds_only_for_patterns():
    def chain(target, count):
        mariofile("".join(f"[s{n}]\n{target}{n}: f{n + 1}\n  true\n" for n in range(count)))
        write({f"f{count}": ""})

    chain("f", 3000)
    assert len(commands("f0")) == 3000
    chain("(f)", 1001)
    assert len(commands("f1")) == 1000
    assert "longer than the limit of 1000: f0 -> f1" in capped("f0").stderr


def test_nothing_runs_if_any_goal_is_wrong():
    mariofile("good:\n  touch good\n[bad]\nbad: absent\n  true\n")
    assert refusal("good", "unknown") == "no rule makes unknown"
    assert "bad needs absent" in refusal("good", "bad")
    assert list(tree()) == ["mario.ini"]


def test_the_default_target():
    mariofile("all.txt: a\n  true\n[a]\na:\n  true\n")
    assert (
        make("-n", "--explain").stdout
        == "# a: it is missing, and all.txt needs it\ntrue\n# all.txt: it is missing\ntrue\n"
    )
    mariofile("all:\n  true\n[default]\nDEFAULT:\n  true\n")
    assert list(reasons()) == ["DEFAULT"]
    mariofile("(.*).o:\n  true\n")
    assert refusal().startswith("name a target")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workers", "0"], "at least 1"),
        (["--workers", "many"], "not a whole number"),
        (["--file", "absent"], "cannot read absent"),
        ([""], "is empty"),
        (["s3://bucket/out"], "s3://bucket/out is in S3, and targets and sources must be files"),
        (["-C", "absent"], "absent: No such file or directory"),
        (["--force", "mario.ini"], "no rule makes mario.ini"),
        (["--local-scheduler", "--controller", "home"], "exclude each other"),
    ],
)
def test_bad_options(arguments, message):
    mariofile("out:\n  true\n")
    assert message in refusal(*arguments)


def test_capacities():
    mariofile("RESOURCES_CPUS = 3\nRESOURCES_db = 4\nRESOURCES_disk = 2\nRESOURCES_none = 0\nout:\n  true\n")
    rule = RuleSet(reader.read("mario.ini")).find("out")
    write({"client.cfg": "[DEFAULT]\nlog = x\n[resources]\ndisk = 1\n"})
    assert refusal("-n") == "mario.ini:5: [DEFAULT] needs 2 of disk, and client.cfg declares only 1"
    write({"luigi.cfg": "\ufeff[Resources]\r\nDisk: 5  # ours\r\n"})
    assert demands([rule])[rule] == (3, (("db", 1, 1), ("disk", 2, 5)), ())
    write({"luigi.cfg": "[resources]\ndisk = 2\ncpus = 64\n"})
    assert demands([rule])[rule] == (1, (("cpus", 3, 64), ("db", 1, 1), ("disk", 2, 2)), ())
    write({"luigi.cfg": "[resources]\ndisk = lots\n"})
    assert refusal().startswith("luigi.cfg: the capacity of disk must be a whole number")


def test_the_merged_file_does_the_same():
    write({"site.ini": "x = 1\ny = 1\n[a]\nz = ${x}\n  more\n(.*).a:\n\techo ${z}\n\n\techo ${y}\n"})
    mariofile("include site.ini\ny = 2\nDEFAULT: 1.a\n")
    before, merged = commands("DEFAULT"), make("--print-ns").stdout
    assert merged.startswith("x = 1\ny = 2\nDEFAULT: 1.a\n\n[a]\n")
    write({"mario.ini": merged})
    assert commands("DEFAULT") == before


def test_the_graph():
    write({'in"\\': ""})
    mariofile('DEFAULT: out\n[out]\nout: in"\\\\\n  true\n')
    assert make("--graph").stdout.splitlines()[2:] == [
        '    n0 [label="in\\"\\\\", shape=note, style=solid]',
        '    n1 [label="out", shape=box, style=filled]',
        "    n0 -> n1",
        '    n2 [label="DEFAULT", shape=box, style=dashed]',
        "    n1 -> n2",
        "}",
    ]
    assert not os.path.exists(".jobmesh")
