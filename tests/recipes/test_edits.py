"""A pipeline runs a step again when something that the step used has been edited, and only then."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.recipes import finish, node_script, run, start, write

PIPELINE = """\
import os, sys
from jobmesh.recipes import *
import helper

OFFSET = 1000

class Add(BaseRecipe, RemoteCommandRecipeMixIn):
    inputs = {"mapfile": ingredient.FileField()}
    outputs = {"total": ingredient.IntField()}

    def go(self):
        print("add")
        places = load_data_map(self.inputs["mapfile"])
        jobs = [ComputeJob(host, "python nodes/task.py", [path]) for host, path in places]
        self._schedule_jobs(jobs)
        scale = self.config.getint("maths", "scale")
        self.outputs["total"] = OFFSET + helper.EXTRA + scale * sum(job.results["value"] for job in jobs)
        self.config.get("maths", "stamped"), self.config.set("maths", "scale", "0")

class Show(BaseRecipe):
    inputs = {"total": ingredient.IntField()}

    def go(self):
        print("show", self.config["units"]["unit"])

class Inner(Pipeline):
    outputs = {"total": ingredient.IntField()}

    def pipeline_logic(self):
        self.outputs["total"] = self.run_task(Add, mapfile="map")["total"]
        self.run_task(Show, total=self.outputs["total"])

class Outer(Pipeline):
    def pipeline_logic(self):
        print(self.run_task(Inner)["total"])

if __name__ == "__main__":
    if sys.argv.pop() == "nested":
        sys.exit(Outer().main())
    inner = Inner()
    status = inner.main()
    print(inner.outputs["total"])
    sys.exit(status)
"""


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    write(path, text.replace(old, new))


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python's own cache misses an edit within the same second.
    write("line.py", PIPELINE)
    write("helper.py", "EXTRA = 100\n")
    write("pipeline.cfg", "[maths]\nscale = 1\nstamped = %(start_time)s\n[units]\nunit = m\n")
    write("map", "localhost = [one]\n")
    write("one", "1")
    write("nodes/bonus.py", "BONUS = 0\n")
    node_script("self.outputs['value'] = int(open(arguments[0]).read()) + bonus.BONUS", head="import bonus")


@pytest.mark.parametrize("shape", ["flat", "nested"])
def test_each_edit_is_noticed(project, shape):
    def printed(*arguments):
        stdout, printed.log = run("line.py", *arguments, shape)
        return stdout.split()

    assert printed() == ["add", "show", "m", "1101"]
    for path, old, new, total, reason in [
        ("line.py", "OFFSET = 1000", "OFFSET = 2000", 2101, "its recipe has changed"),
        ("helper.py", "100", "200", 2201, "its recipe has changed"),
        ("nodes/task.py", "+ bonus", "+ 1 + bonus", 2202, "nodes/task.py has changed"),
        ("nodes/bonus.py", "0", "1", 2203, "nodes/task.py has changed"),
        ("pipeline.cfg", "scale = 1", "scale = 2", 2206, "scale in [maths] in the configuration has changed"),
        ("one", "1", "2", 2208, "/one has changed"),
    ]:
        edit(path, old, new)
        assert printed() == ["add", "show", "m", str(total)] and reason in printed.log
    edit("line.py", 'print("show"', 'print("shown"')
    assert printed() == ["shown", "m", "2208"]
    edit("pipeline.cfg", "unit = m", "unit = km")
    assert printed() == ["shown", "km", "2208"]
    edit("line.py", 'print("add")', 'print( "add" )  # a comment')
    edit("pipeline.cfg", "[units]", "unread = 1\n[remote]\nmax_per_node = 1\n[units]")
    os.utime("nodes/task.py", (0, 0))
    os.remove("one")
    assert printed("--start-time", "later") == ["2208"]


def test_data_on_another_host(project, sshd):
    host = sshd.host()
    write("map", "host1 = [two]\n")
    write(host.home / "two", "2")
    edit("line.py", '"python nodes/task.py"', repr(f"python {os.getcwd()}/nodes/task.py"))
    arguments = "line.py", "--workdir", "~", "flat"
    assert [run(*arguments)[0].split() for _ in range(2)] == [["add", "show", "m", "1102"], ["1102"]]
    write(host.home / "two", "3")
    stdout, log = run(*arguments)
    assert stdout.split()[-1] == "1103" and "two on host1 has changed" in log
    sshd.stop()
    stdout, log = run(*arguments)
    assert stdout == "1103\n" and "cannot look at the data on host1" in log


STEPS = """\
import os, signal, sys
from jobmesh.recipes import *

class Step(BaseRecipe, RemoteCommandRecipeMixIn):
    inputs = {"label": ingredient.StringField(), "command": ingredient.StringField(), "data": ingredient.Field()}

    def go(self):
        print(self.inputs["label"], flush=True)
        self._schedule_jobs([ComputeJob("localhost", self.inputs["command"] + "; true")])
        if os.path.exists(path := self.inputs["label"] + ".signal"):
            number = int(open(path).read())
            os.remove(path)
            os.kill(os.getpid(), number)

class Line(Pipeline):
    def pipeline_logic(self):
        data = DataMap([("localhost", "set", False)])
        self.run_task(Step, label="read", command="sh look.sh", data=data)
        self.run_task(Step, label="alter", command="echo >> set/table", data=data)
        self.run_task(Step, label="unnamed", command="echo >> set/table", data=[])

if __name__ == "__main__":
    sys.exit(Line().main())
"""


@pytest.fixture
def in_place():
    write("set/table", "")
    write("look.sh", "ls set")
    return write("line.py", STEPS)


def test_what_steps_do_to_their_data_is_no_edit(in_place):
    everything = "read\nalter\nunnamed\n"
    assert [run(in_place)[0] for _ in range(2)] == [everything, ""]
    write("set/table", "fetched anew")
    assert [run(in_place)[0] for _ in range(2)] == [everything, ""]
    write("look.sh", "ls -l set")
    assert run(in_place)[0] == everything


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_step_that_is_stopped_while_it_changes_data_has_no_earlier_one_run_again(in_place, number, status):
    write("unnamed.signal", str(int(number)))
    finish(start(in_place), status)
    stdout, log = run(in_place)
    assert stdout == "unnamed\n" and ("the step that was killed" in log) == (number == signal.SIGKILL)
    assert run(in_place)[0] == ""


def test_an_edit_made_while_the_pipeline_runs_counts_for_the_next_run(project):
    edit("line.py", "import helper\n", "import helper\nimport time\n")
    late_edit = "time.sleep(0.05); open('helper.py', 'w').write('EXTRA = 500')"
    edit("line.py", "    inner = Inner()", f"    if helper.EXTRA == 100:\n        {late_edit}\n    inner = Inner()")
    assert [run("line.py", "flat")[0].split()[-1] for _ in range(2)] == ["1101", "1501"]


def test_a_recipe_that_has_no_file():
    program = (
        "from jobmesh.recipes import *\n"
        "class Say(BaseRecipe):\n    def go(self):\n        print(%r)\n"
        "class Line(Pipeline):\n    def pipeline_logic(self):\n        self.run_task(Say)\n"
        "Line().main()"
    )
    assert [run("-c", program % word)[0] for word in "aab"] == ["a\n", "", "b\n"]
