"""Ingredients, and the places that their values come from."""

import configparser
import logging
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobmesh import JobmeshError, __version__
from jobmesh.recipes import BaseRecipe, catch_segfaults, ingredient, run_recipe
from jobmesh.recipes.config import Config
from tests.recipes.test_formats import SAMPLES, with_samples
from tests.support.docs import example
from tests.support.processes import lines
from tests.support.recipes import write


@pytest.fixture(autouse=True)
def no_config_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


def recipe(outputs=None, go=lambda self: 0, **inputs):
    return type("demo", (BaseRecipe,), {"inputs": inputs, "outputs": outputs or {}, "go": go})()


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("StringField", [("a", "a"), (Path("a"), "a")], [1, None]),
        ("IntField", [(" 12", 12), (3.0, 3)], ["1.5", 1.5, "", None]),
        ("FloatField", [("1e-3", 0.001), (2, 2.0)], ["1,5", None]),
        ("BoolField", [(word, True) for word in ("True", "YES", "on", "t", "Y", "1", True)], ["maybe", "2"]),
        ("BoolField", [(word, False) for word in ("false", "No", "OFF", "F", "0", "None", "", False)], ["nope"]),
        ("ListField", [("[a, b,]", ["a", "b"]), ("a", ["a"]), ("['a', 'b']", ["a", "b"]), ((1,), (1,))], [5, "[a,"]),
        ("DictField", [("{'a': [1]}", {"a": [1]}), ({}, {})], ["open('x', 'w')", "{[]: 1}", [1]]),
        ("FileField", [("file", "file"), (".", ".")], ["absent", 0]),
        ("FileList", [("[file, .]", ["file", "."])], ["file,absent", 5]),
        ("ExecField", [("/bin/sh", "/bin/sh"), ("sh", "sh")], ["./file", "/bin"]),
        ("DirectoryField", [("new/deep", "new/deep")], ["file", "file/below"]),
    ],
)
def test_each_field(kind, good, bad):
    write("file", "")
    inputs = recipe(x=getattr(ingredient, kind)()).inputs
    for value, expected in good:
        inputs["x"] = value
        assert (inputs["x"], type(inputs["x"])) == (expected, type(expected))
    for value in bad:
        with pytest.raises(TypeError, match="the input x cannot be"):
            inputs["x"] = value
    assert Path("new/deep").is_dir() == (kind == "DirectoryField")


def test_fields_of_ones_own():
    class ShortNames(ingredient.ListField):
        @classmethod
        def is_valid(value):
            return all(len(name) < 3 for name in value)

    namespace = {"ingredient": ingredient}
    exec(example("docs/recipes.md", "python", "class Percentage"), namespace)
    inputs = recipe(share=namespace["Percentage"](), names=ShortNames()).inputs
    inputs.update(share="12%", names="a,b")
    assert (inputs["share"], inputs["names"]) == (12, ["a", "b"])
    with pytest.raises(TypeError, match="share cannot be '101': it must be from 0 to 100"):
        inputs["share"] = "101"
    with pytest.raises(TypeError, match="not a valid ShortNames"):
        inputs["names"] = "long"


def test_each_source_gives_way_to_the_one_before():
    names = ["line", "parset", "task", "section", "general", "default"]
    demo = recipe(**{name: ingredient.StringField(f"--{name}", default="default") for name in names})

    def values(source, count):
        return "".join(f"{name.upper()} = {source}\r\n" for name in names[:count])

    write("demo.parset", values("parset", 2))
    write("tasks", "\ufeff[other]\nx = %(undefined)s\n[mine]\nrecipe = demo\n" + values("%(word)s", 3))
    general = "[DEFAULT]\nword = task\ntask_files = [%(cwd)s/tasks]\n" + values("general", 5)
    write(".pipeline.cfg", f"{general}[demo]\n{values('section', 4)}[logging]\nlog_file = logs/%(job_name)s.log")
    assert demo.main(["a.ms", "--line", "line", "b.ms", "-j", "100%"]) == 0
    assert [demo.inputs[name] for name in names] == names
    assert (demo.inputs["args"], demo.inputs["job_name"]) == (["a.ms", "b.ms"], "100%")
    assert demo.config.get("layout", "job_directory") == f"{os.getcwd()}/jobs/100%"
    assert Path("logs/100%.log").exists()


def test_inputs_merge_down_the_classes_and_take_over_options():
    class Parent(BaseRecipe):
        inputs: ClassVar = {"count": ingredient.IntField("-n"), "fast": ingredient.BoolField("--fast", default=False)}

    class Child(Parent):
        inputs: ClassVar = {"nodes": ingredient.ListField("--nodes"), "args": ingredient.FileList(default=[])}

    child = Child()
    assert child.main(["-n", "3", "--nodes", "a,b", ".", "--fast"]) == 0
    assert [child.inputs[name] for name in ("count", "nodes", "fast", "dry_run")] == [3, ["a", "b"], True, False]
    assert Child().main(["-n", "3", "--nodes", "a", "absent"]) == 2


def test_help_lists_the_inputs(capsys):
    demo = recipe(gain=ingredient.FloatField("--gain", default=0.5, help="in %"), need=ingredient.IntField(help="it"))
    with pytest.raises(SystemExit):
        demo.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--gain GAIN in % (default: 0.5)" in text and "--need NEED it (required)" in text and "--controller" in text
    assert re.search(r"examples: (python \S+ --need NEED.*){3}$", text)
    with pytest.raises(SystemExit):
        demo.main(["--version"])
    assert capsys.readouterr().out == f"jobmesh {__version__}\n"


def test_a_configuration_reads_the_same_however_it_was_typed():
    clean = "[DEFAULT]\nword = w\n[demo]\ncount = 3\nname = %(word)s\n[remote]\nmax_per_node = 2\n"
    spaced = clean.replace("[", "[ ").replace("]", " ] ; why").replace(" = ", "\t:").replace("\n", "\r\n\r\n")
    noted = clean.replace("= w", '= "w"  # it\'s quoted').replace("3", "3 ;three")
    for text in (
        noted,
        clean,
        clean.lower(),
        clean.upper().replace(")S", ")s").replace("W\n", "w\n"),
        "\ufeff" + spaced,
    ):
        demo = recipe(count=ingredient.IntField(default=0), name=ingredient.StringField(default=""))
        assert demo.main(["-c", write("c", text)]) == 0
        assert (demo.inputs["count"], demo.inputs["name"], demo.config.get("remote", "max_per_node")) == (3, "w", "2")


def test_what_is_no_comment_in_a_configuration():
    config = Config([write("c", "[s]\na = #fff\nb = ' x # y'\nc = x#y;z\nd = [1,\n  # one more\n  2] # two")])
    assert list(config["s"].values()) == ["#fff", " x # y", "x#y;z", "[1,\n2]"]


@settings(derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([*"[]=:%#; \t\n", "\n", "[a]\n", "[default]\n", "k", "%(k)s", "k = "])).map("".join))
def test_any_text_is_a_configuration_or_is_refused_by_line(text):
    try:
        config = Config([write("c", text)])
        for section in config:
            assert all(place.startswith("c:") for *_, place in config.settings(section, config.written_keys(section)))
    except JobmeshError as error:
        assert re.match(r"c:\d+: ", str(error))


def multiplying(seed):
    """Filled in, k8 holds the seed 100 ** 8 times."""
    return f"[DEFAULT]\nk0 = {seed}\n" + "".join(f"k{n + 1} = {f'%(k{n})s' * 100}\n" for n in range(8))


def test_a_name_is_filled_in_once_however_often_it_is_used():
    assert Config([write("c", multiplying(""))]).get("DEFAULT", "k8") == ""


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(st.sampled_from([*"%(s)x", "%%", "%(a)s", "%(B)s", "%(c)s"])).map("".join), min_size=2))
def test_values_are_filled_in_as_the_standard_library_does(values):
    def outcome(parser):
        parser.defaults().update(zip("ab", values, strict=False))
        try:
            return parser.get("DEFAULT", "a")
        except configparser.Error as error:
            return type(error)

    assert outcome(Config()) == outcome(configparser.ConfigParser())


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ([], "", "no value was given for the input count (--count)"),
        (["--count", "x"], "", "the input count cannot be 'x' (--count): it must be a whole number"),
        (["--count", "1"], "", "the input tool cannot be '/absent' (its default)"),
        (["--cuont", "1"], "", "unrecognized arguments: --cuont"),
        (["-c", "absent"], "", "the input config cannot be 'absent'"),
        (["-S", "a", "--controller", "home"], "", "a standing controller has its own nodes"),
        (["--node-timeout", "9", "--controller", "home"], "", "give --node-timeout to `jobmesh up`"),
        ([], "[demo]\ntool = sh\n  count = 1", "c:2: count is indented"),
        (["-S", "tcp://a"], "", "'tcp://a' is not a node"),
        ([], "[demo]\n\ncount = many", "count cannot be 'many' (c:3)"),
        ([], "[demo]\ncuont = 1", "there is no input named cuont (c:2)"),
        ([], "[demo]\ncount = %(x)s", "c:2: count uses %(x)s, which is not defined"),
        ([], "[demo]\ncount = 5%", "c:2: count has a % that begins no"),
        pytest.param(
            [], multiplying("x") + "count = %(k8)s", "c:11: count is longer than the limit of 16 MiB", id="vast"
        ),
        ([], "count = 1", "c:1: a [section] must come before"),
        ([], "[demo]\ncount", "c:2: expected [section] or KEY = VALUE"),
        ([], "[DEFAULT]\nruntime_directory = /absent", "runtime_directory cannot be '/absent' (c:2)"),
        (["--count=1", "--tool=sh"], "[remote]\nmethod = mpirun", "c:2: the method must be ssh or local"),
    ],
)
def test_a_bad_input_is_named_before_anything_runs(arguments, config, message, capsys):
    ran = []
    demo = recipe(go=ran.append, count=ingredient.IntField("--count"), tool=ingredient.ExecField(default="/absent"))
    assert demo.main(["-c", write("c", config), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not ran


def test_outputs_are_checked(caplog):
    declared = {"count": ingredient.IntField(), "note": ingredient.StringField(optional=True)}

    def setting(**outputs):
        return recipe(declared, lambda self: self.outputs.update(outputs))

    assert run_recipe(setting(count="3"))[:2] == (0, {"count": 3})
    for outputs, message in [
        ({"note": "x"}, "ended without setting its output count"),
        ({"count": "x"}, "the output count cannot be 'x'"),
        ({"total": 1}, "there is no output named total"),
    ]:
        demo = setting(**outputs)
        assert (demo.main([]), dict(demo.outputs)) == (1, {})
        assert message in caplog.text


def test_exit_statuses(caplog):
    statuses = [recipe(go=go).main([]) for go in (lambda _: None, lambda _: 3, lambda _: 256, lambda _: 1 / 0)]
    assert statuses == [0, 3, 1, 1] and "ZeroDivisionError" in caplog.text
    assert recipe(go=lambda self: self.error.set()).main([]) == 1


def test_a_crashed_program_is_run_again(caplog):
    caplog.set_level(logging.INFO)
    logger, cleaned = logging.getLogger("test"), []
    crash_twice = "ulimit -c 0; echo $X >> runs; echo out; echo err >&2; [ $(wc -l < runs) -gt 2 ] || kill -SEGV $$"
    command, env = ["sh", "-c", crash_twice], {**os.environ, "X": "x"}
    assert catch_segfaults(command, ".", env, logger, max=2, cleanup=lambda: cleaned.append(1)).returncode == 0
    assert (lines("runs"), cleaned) == (["x"] * 3, [1, 1])
    assert {(logging.INFO, "sh: out"), (logging.WARNING, "sh: err")} <= {row[1:] for row in caplog.record_tuples}
    os.unlink("runs")
    for failing, code in [(command, -11), (["sh", "-c", "echo >> runs; exit 3"], 3)]:
        with pytest.raises(subprocess.CalledProcessError) as caught:
            catch_segfaults(failing, None, None, logger)
        assert caught.value.returncode == code
    assert len(lines("runs")) == 3


def test_a_node_script_imports_next_to_nothing():
    code = (
        "import sys; before = set(sys.modules); from jobmesh.recipes import NodeTask; print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(set(loaded) - set(sys.builtin_module_names)) == [
        "jobmesh",
        "jobmesh.recipes",
        "jobmesh.recipes.node",
        "jobmesh.recipes.node.messages",
    ]


@with_samples
def test_the_sample_configuration_and_tasks():
    config = Config([SAMPLES / "parset/pipeline.cfg"])
    config.predefine(cwd="/here", job_name="j", start_time="t")
    runtime = "/home/user/Work/pipeline_runtime_full"
    assert config.get("logging", "log_file") == f"{runtime}/jobs/j/logs/t/pipeline.log"
    assert config.get("logging", "datefmt", raw=True) == "%Y-%m-%d %H:%M:%S"
    assert ingredient.ListField().check(config.value("DEFAULT", "task_files")) == ["/here/tasks.cfg"]
    tasks = Config([SAMPLES / "parset/tasks.cfg"], config.defaults())
    assert (len(tasks.sections()), tasks.value("ndppp", "recipe"), tasks.value("bbs", "key")) == (10, "dppp", "bbs_j")
    with pytest.raises(JobmeshError, match=r"tasks.cfg:9: makevds uses %\(lofarroot\)s"):
        tasks.value("vdsmaker", "makevds")
    sky = recipe(min_flux=ingredient.FloatField(), skymodel_file=ingredient.StringField())
    sky.name = "skymodel"
    files = {"config": SAMPLES / "parset/pipeline.cfg", "task_files": [SAMPLES / "parset/tasks.cfg"]}
    assert run_recipe(sky, {**files, "job_name": "j", "runtime_directory": "."}).status == 0
    assert (sky.inputs["min_flux"], sky.inputs["skymodel_file"]) == (0.5, "./jobs/j/parsets/bbs.skymodel")
