"""Recipes that send jobs to real agents."""

import logging
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jobmesh import JobmeshError
from jobmesh.recipes import BaseRecipe, ComputeJob, RemoteCommandRecipeMixIn, run_recipe
from tests.support.daemons import ask
from tests.support.docs import example
from tests.support.processes import ROOT, is_alive, lines, needs, wait_until
from tests.support.recipes import finish, node_script, recipe_script, run, start, write
from tests.support.slurm import Slurm

PAGE = "docs/recipes.md"
EXAMPLES = ROOT / "examples/recipes"
WAITING = """
    with open("recorder", "a") as recorder:
        print(os.environ["JOBMESH_NODE"], os.getpid(), file=recorder)
    self.logger.info("waiting")
    while arguments and not os.path.exists(arguments[0]):
        time.sleep(0.02)
    self.outputs["node"] = os.environ["JOBMESH_NODE"]
"""


@pytest.fixture(autouse=True)
def no_config_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


def schedule(*jobs, inputs=None, **options):
    class Scheduling(BaseRecipe, RemoteCommandRecipeMixIn):
        def go(self):
            assert self._schedule_jobs(jobs, **options) == dict(enumerate(jobs))

    return run_recipe(Scheduling, inputs)


def reporting(jobs):
    """A recipe that prints each job's status and node, however it ends."""
    return recipe_script(
        f"""
        jobs = {jobs}
        try:
            self._schedule_jobs(jobs)
        finally:
            print(*[f"{{job.results['returncode']}}:{{job.results.get('node', '')}}" for job in jobs])
        """,
        head=f"command = {node_script(WAITING)!r}",
    )


def logged(pattern):
    return wait_until(lambda: re.search(pattern, Path("log").read_text()), 60, pattern)


def start_logging(*arguments):
    with open("log", "w") as log:
        return start(*arguments, stderr=log)


def test_the_tutorial():
    write("nodes/count.py", example(PAGE, "python", "class Count("))
    write("master/count.py", example(PAGE, "python", "class count("))
    write("report.py", example(PAGE, "python", "class Report("))
    write("test_count.py", example(PAGE, "python", "def test_count"))
    done = subprocess.run(example(PAGE, "sh", "logs.map"), shell=True, capture_output=True, text=True, check=True)
    assert "[localhost] reading one.log" in done.stderr and done.stderr.endswith("output total = 3\n")
    assert "ends where it needs a job's result 'lines'" in run("report.py", "-n")[1]
    first, second = run("report.py"), run("report.py")
    assert first[0] == second[0] == "3 errors and 1 warnings\n"
    assert (first[1].count("reading"), second[1].count("reading"), second[1].count("done already")) == (4, 0, 2)
    run("-c", "import pathlib, test_count; test_count.test_count(pathlib.Path.cwd())")
    exec(example(PAGE, "python", "makeSubset"))
    table = (ROOT / PAGE).read_text().partition("| Here |")[2].partition("\n\n")[0]
    exec("from jobmesh.recipes import " + ", ".join(re.findall(r"`(\w+)`(?=[^|]*\|$)", table, re.MULTILINE)))


def test_any_picklable_value_goes_there_and_back():
    write("shapes.py", "import dataclasses\n@dataclasses.dataclass\nclass Square:\n    side: int\n")
    write("nodes/local_kinds.py", "class Verdict:\n    text = 'fine'\n")
    head = "import local_kinds\nclass Own:\n    text = 'own'"
    body = "self.outputs.update(back=arguments[1:], twice=arguments[0](2), kinds=[local_kinds.Verdict(), Own()])"
    command = node_script(body, head=head)
    script = recipe_script(
        f"""
        loop = []
        loop.append(loop)
        values = [Colour.RED, shapes.Square(2), bytearray(b"x"), {{1}}, decimal.Decimal(1), os.urandom(3_000_000)]
        jobs = [ComputeJob(None, {command!r}, [lambda x: 2 * x, *each]) for each in (values, [loop])]
        self._schedule_jobs(jobs)
        results = jobs[0].results
        assert [(type(each), each) for each in results["back"][2:]] == [(type(each), each) for each in values[2:]]
        assert results["back"][0] is Colour.RED and results["back"][1].side == 2 and results["twice"] == 4
        assert [kind.text for kind in results["kinds"]] == ["fine", "own"]
        assert jobs[1].results["back"][0][0] is jobs[1].results["back"][0]
        """,
        head="import decimal, enum, os, shapes\nColour = enum.Enum('Colour', 'RED')",
    )
    run(script)


def test_plain_values_of_any_size():
    values = [None, True, -(2**70), 1.5, "é\udcff", {"a": (1, [b""])}, list(range(5000))]
    values += [random.Random(size).randbytes(size) for size in (4050, 65_535, 65_536, 20_000_000)]
    command = node_script("self.outputs['back'], self.outputs['argv'] = arguments[0], sys.argv")
    jobs = [ComputeJob("localhost", command, [value]) for value in values]
    assert schedule(*jobs).status == 0
    assert [job.results["back"] for job in jobs] == values
    assert jobs[3].results["argv"] == [os.path.abspath("nodes/task.py"), "3", "jobmesh", "3"]


def test_each_way_to_fail_fails_that_job_alone():
    command = node_script("self.outputs['partial'] = 1\nexec(arguments[0])\nreturn eval(arguments[1])")
    forgetful = write("nodes/forgetful.py", Path("nodes/task.py").read_text().replace("sys.exit(", "("))
    cases = [
        (command, "", "None", 0, True, ""),
        (command, "", "3", 3, True, "job 1 failed: exit status 3"),
        (command, "", "256", 1, True, ""),
        (command, "", "'done'", 1, True, "run() must give 0 for success, but gave 'done'"),
        (command, "sys.exit(4)", "", 4, True, ""),
        (command, "1 / 0", "", 1, False, "ZeroDivisionError"),
        (command, "os.kill(os.getpid(), 9)", "", -9, False, "signal 9"),
        (command, "self.outputs['file'] = (n for n in ())", "0", 1, False, "cannot send the job's outputs"),
        (command, "self.outputs['big'] = bytes(2**31 + 1)", "0", 1, False, "more than the limit of 2 GiB"),
        (command, "os.write(3, b'not a note at all')", "0", 1, False, "wrote to descriptor 3"),
        (command, "os.write(3, b'000000-0a1')", "0", 1, False, "job 10 wrote to descriptor 3"),
        (f"python {forgetful}", "", "5", 5, True, ""),
        ("python absent.py", "", "", 1, False, "cannot read the node script absent.py"),
        ("absent-program", "", "", 127, False, "absent-program"),
    ]
    jobs = [ComputeJob("h", line, [statement, value]) for line, statement, value, *_ in cases]
    outcome = schedule(*jobs)
    assert outcome.status == 1
    assert [(job.results["returncode"], "partial" in job.results) for job in jobs] == [case[3:5] for case in cases]
    log = "\n".join(map(logging.Formatter().format, outcome.records))
    assert [case[5] for case in cases if case[5] not in log] == []
    assert "only a recipe can start it" in run("nodes/task.py", status=2)[1]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (ComputeJob("h", "true", [(n for n in ())]), "job 1: its arguments cannot be pickled"),
        (ComputeJob("h", "true", "text"), "job 1: its arguments must be a list"),
        (ComputeJob(["h"], "true"), "job 1: its host must be"),
        (ComputeJob("-oProxyCommand=x", "true"), "job 1: its host must be"),
        (ComputeJob("a,b", "true"), "job 1: its host must be"),
        (ComputeJob("h", " "), "job 1: its command must be"),
        (ComputeJob("h", "python 'open"), "no closing quotation"),
        (ComputeJob("h", "true", resources={"cores": "many"}), "cores must be a whole number"),
        (ComputeJob("h", "true", resources={"memory": "lots"}), "job 1: memory: 'lots' is not"),
    ],
)
def test_a_bad_job_is_refused_before_any_runs(job, message):
    with pytest.raises(JobmeshError, match=message):
        schedule(ComputeJob("h", "touch ran #"), job)
    assert not Path("ran").exists()


def test_arguments_past_the_limit_are_refused():
    with pytest.raises(JobmeshError, match=r"job 0: .* limit of 2 GiB"):
        schedule(ComputeJob("h", "true", [bytes(2**31 + 1)]))


def test_a_dry_run_runs_nothing():
    outcome = schedule(ComputeJob("h", "touch ran #", [1]), inputs={"dry_run": True})
    assert outcome.messages == ["[h] would run touch ran # with [1]"] and not Path("ran").exists()


def test_threads_may_log_while_the_outputs_are_sent():
    command = node_script(
        """
        logger = self.logger
        threading.Thread(target=lambda: [logger.info("x" * 99_999) for _ in range(50)]).start()
        self.outputs["text"] = "y" * 5_000_000
        """,
        head="import threading",
    )
    job = ComputeJob("north", command)
    assert schedule(job).messages == ["[north] " + "x" * 99_999] * 50
    assert job.results["text"] == "y" * 5_000_000


def test_a_limit_too_large_to_send_is_refused():
    class Wide(BaseRecipe, RemoteCommandRecipeMixIn):
        def go(self):
            self._schedule_jobs([ComputeJob("north", "true")], max_per_node=2**64)

    with pytest.raises(JobmeshError, match="max_per_node must be a whole number"):
        run_recipe(Wide)


def test_records_and_printed_lines_are_marked_with_the_host():
    command = node_script(
        """
        self.logger.debug("%d%% of %s", 5, self, extra={"stage": "solve"})
        logging.getLogger("library").warning("from a library")
        print("out")
        os.write(2, b"\\xff no newline")
        children = [multiprocessing.Process(target=self.logger.info, args=[letter * 99_999]) for letter in "xyz"]
        [child.start() for child in children], [child.join() for child in children]
        """,
        head="import logging, multiprocessing\nmultiprocessing.set_start_method('fork')",
    )
    outcome = schedule(ComputeJob("north", command))
    found = {(record.levelname, record.getMessage()) for record in outcome.records[1:] + outcome.records[:1]}
    assert found >= {("WARNING", "[north] from a library"), ("INFO", "[north] out")}
    assert found >= {("WARNING", "[north] \ufffd no newline"), *(("INFO", "[north] " + c * 99_999) for c in "xyz")}
    (debug,) = [record for record in outcome.records if record.levelname == "DEBUG"]
    assert (debug.host, debug.stage, debug.funcName) == ("north", "solve", "run")
    assert debug.getMessage().startswith("[north] 5% of <__main__.Task")


def test_ways_to_write_the_command():
    body = "self.outputs['seen'] = os.environ.get('X'), sys.flags.optimize, __file__"
    script = node_script(body, "my nodes/task.py").removeprefix("python ")
    direct = write("direct", "#!/usr/bin/env python\n" + Path(script).read_text())
    write("elsewhere/direct", Path(script).read_text() + "# another file\n")
    commands = {
        f"python {script}": (None, 0, script),
        f"{sys.executable} -u -O '{script}'": (None, 1, script),
        f'X="$JOBMESH_NODE 1" nice python "{script}"': ("h 1", 0, script),
        f"./{direct}": (None, 0, os.path.abspath(direct)),
        "cd elsewhere && python direct": (None, 0, os.path.abspath("elsewhere/direct")),
    }
    jobs = [ComputeJob("h", command) for command in commands]
    assert schedule(*jobs).status == 0
    assert [job.results["seen"] for job in jobs] == list(commands.values())


def test_limits_per_node_and_cores(mesh):
    agents = [mesh.agent(name, slots=3) for name in "ab"]
    command = node_script(
        """
        mine = "busy-" + os.environ["JOBMESH_NODE"]
        os.mkdir(mine)
        open(mine + "-seen", "w").close()
        while not (os.path.exists("busy-a-seen") and os.path.exists("busy-b-seen")):
            time.sleep(0.01)
        time.sleep(0.1)
        os.rmdir(mine)
        self.outputs["threads"] = os.environ.get("OMP_NUM_THREADS")
        """
    )
    script = recipe_script(
        f"""
        self._schedule_jobs([ComputeJob(host, {command!r}) for host in ["a", "b", "A", None] * 2], max_per_node=1)
        jobs = self._schedule_jobs([ComputeJob("a", {command!r}, resources={{"cores": n}}) for n in (2, 2, 8)])
        print(*[job.results["threads"] for job in jobs.values()])
        """
    )
    stdout, log = run(script, "-S", ",".join(agent.url for agent in agents), "--dashboard", "0")
    assert stdout == "2 2 8\n" and "the dashboard is at http://127.0.0.1:" in log


@pytest.mark.parametrize("reach", ["agent", "ssh"])
def test_a_job_waits_out_a_dropped_link_and_logs_live(mesh, sshd, proxy, reach):
    link = proxy((mesh.agent("a") if reach == "agent" else sshd.host("a")).port)
    sshd.route("a", link.port)
    node = link.url if reach == "agent" else "a"
    recipe = start_logging(reporting("[ComputeJob('a', command, ['go'])]"), "-S", node, "--node-timeout", "2")
    logged(r"INFO +Recipe: \[a\] waiting")
    link.stall()
    logged("no word from a")
    link.restore()
    logged("a is up")
    link.cut(refuse=True)
    time.sleep(3)  # an outage past the patience, in which the agent has seen the link closed
    link.restore()
    write("go", "")
    assert finish(recipe)[0] == "0:a\n" and len(lines("recorder")) == 1


@pytest.mark.parametrize(
    ("job", "options", "moves"),
    [("None", [], True), ("None", ["--no-requeue"], False), ("None, requeue=False", [], False), ("'a'", [], False)],
)
def test_only_a_job_without_a_host_moves(mesh, proxy, job, options, moves):
    first, second = mesh.agent("a"), proxy(mesh.agent("b").port)
    second.cut(refuse=True)
    script = reporting(f"[ComputeJob(command=command, arguments=['go'], host={job})]")
    recipe = start_logging(script, "-S", f"{first.url},{second.url}", *options)
    logged(r"\[a\] waiting")
    second.restore()
    first.kill()
    if moves:
        logged(r"starts again(.*\n)*.*\[b\] waiting")
    write("go", "")
    assert finish(recipe, 0 if moves else 1)[0] == ("0:b\n" if moves else "255:\n")
    assert len(lines("recorder")) == 1 + moves


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_jobs_and_keeps_what_has_finished(number):
    script = reporting("[ComputeJob('localhost', command, wait) for wait in ([], ['never'], [])]")
    recipe = start_logging(script, "-S", "1/:")
    wait_until(lambda: len(lines("recorder")) == 2)
    os.killpg(recipe.pid, number)
    if number == signal.SIGKILL:
        finish(recipe, -number)
    else:
        first, *others = finish(recipe, 128 + number)[0].split()
        assert first == "0:local" and not any(other.startswith("0") for other in others)
    wait_until(lambda: not any(is_alive(int(line.split()[1])) for line in lines("recorder")), 10)
    assert len(lines("recorder")) == 2 and "Traceback" not in Path("log").read_text()


def test_ctrl_c_does_not_wait_for_a_silent_node(mesh, proxy):
    link = proxy(mesh.agent("a").port)
    recipe = start_logging(reporting("[ComputeJob('a', command, ['never'])]"), "-S", link.url, "--node-timeout", "300")
    logged(r"\[a\] waiting")
    link.stall()
    os.killpg(recipe.pid, signal.SIGINT)
    assert recipe.wait(20) == 130
    assert "interrupted" in Path("log").read_text()
    finish(recipe, 130)


def test_ssh_is_tried_only_once_every_named_node_has_given_its_name(mesh, proxy, monkeypatch):
    os.chmod(write("bin/ssh", '#!/bin/sh\necho "$@" >> dialled\necho "no route" >&2\nexit 255\n'), 0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")
    near, late = mesh.agent("near"), proxy(mesh.agent("late").port)
    late.cut(refuse=True)
    script = reporting("[ComputeJob(host, command) for host in ('late', 'other', 'near', 'localhost')]")
    recipe = start_logging(script, "-S", near.url, "-S", late.url)
    logged("so its jobs wait until that answers")
    wait_until(lambda: len(lines("recorder")) == 2)
    assert not lines("dialled")
    late.restore()
    assert finish(recipe, 1)[0] == "0:late 255: 0:near 0:local\n"
    assert lines("dialled") and not any(" late " in line for line in lines("dialled"))
    logged(r"\[other\] job 1 failed: cannot reach other: .*no route")
    late.cut(refuse=True)
    assert late.url in run(reporting("[ComputeJob('late', command)]"), "-S", late.url, status=1)[1]


def test_a_host_that_cannot_be_reached_spoils_no_later_job(sshd):
    sshd.host("present")
    script = recipe_script(
        """
        for host in ("absent", "localhost", "absent", "present"):
            print(self._schedule_jobs([ComputeJob(host, "true")])[0].results["returncode"])
        """
    )
    stdout, log = run(script, status=1)
    assert stdout == "255\n0\n255\n0\n" and re.search("job 0 failed: cannot reach absent: ssh.*refused", log)


def test_jobs_without_a_host_run_in_slurm_allocations():
    command = node_script("self.logger.info('here')\nself.outputs['node'] = os.environ.get('SLURM_JOB_ID', 'none')")
    script = recipe_script(
        f"""
        jobs = self._schedule_jobs([ComputeJob(host, {command!r}) for host in (None, None, "localhost")])
        print(*[job.results["node"] for job in jobs.values()])
        """
    )
    with Slurm() as slurm:
        done = slurm.run(sys.executable, script, "-S", "slurm://short?cpus=2")
        assert done.stdout == "1 1 none\n" and done.stderr.count("] here") == 3
        wait_until(lambda: not slurm.jobs(), 60, "the allocation to be given back")


def test_a_standing_controller_keeps_its_nodes(mesh):
    mesh.controller("-S", mesh.agent("a").url)
    script = reporting("[ComputeJob(host, command) for host in ('a', None, 'localhost')]")
    assert run(script, "--controller", "home")[0] == "0:a 0:a 0:local\n"
    assert [node["name"] for node in ask("nodes")] == ["a"]


def test_a_host_with_nothing_installed(sshd):
    host = sshd.host("far")
    assert subprocess.run(["ssh", "far", "command -v python || python3 -c 'import jobmesh'"]).returncode == 1
    write("nodes/helpers/__init__.py", "from helpers import inner")
    write("nodes/helpers/inner.py", "WORD = 'staged'")
    write(host.home / "nodes/task.py", "raise SystemExit('an old copy')")
    body = """
        catch_segfaults(["echo", helpers.inner.WORD, os.environ["PREPARED"]], None, None, self.logger)
        self.outputs.update(back=arguments, cwd=os.getcwd())
        """
    node_script(body, head="import helpers\nfrom jobmesh.recipes import catch_segfaults, Parset, load_data_map")
    script = recipe_script(
        """
        (job,) = self._schedule_jobs([ComputeJob("far", "python nodes/task.py", [{1}])]).values()
        print(job.results["back"], job.results["cwd"])
        """
    )
    stdout, log = run(script, "--workdir", "~", "--setup", "export PREPARED=yes")
    assert stdout == f"({{1}},) {host.home}\n" and "[far] echo: staged yes" in log


def test_a_resumed_job_never_meets_its_predecessor(mesh):
    body = """
        earlier = open("pids").read().split() if os.path.exists("pids") else []
        print(os.getpid(), file=open("pids", "a"), flush=True)
        time.sleep(0 if earlier else 600)
        return any(os.path.exists(f"/proc/{pid}/cwd") for pid in earlier)
        """
    recipe_script(f"self._schedule_jobs([ComputeJob('a', {node_script(body)!r})])")
    logic = "{'pipeline_logic': lambda self: print(self.run_task('recipe'))}"
    write("line.py", f"from jobmesh.recipes import Pipeline\nexit(type('Line', (Pipeline,), {logic})().main())")
    command = ["line.py", "-S", mesh.agent("a").url, "--node-timeout", "4"]
    pipeline = start(*command)
    wait_until(lambda: lines("pids"), 60)
    pipeline.kill()
    finish(pipeline, -9)
    run(*command)
    assert len(lines("pids")) == 2


def colours(path):
    """Those of an image that are not grey."""
    pixels = subprocess.check_output(["convert", path, "-depth", "8", "rgb:-"])
    return {pixel for pixel in zip(pixels[::3], pixels[1::3], pixels[2::3], strict=True) if len(set(pixel)) > 1}


@pytest.fixture
def pictures(mesh):
    """Two agents with a folder each. Returns the options that reach them, and each folder's colours."""
    needs("montage", "convert")
    agents = [mesh.agent(name) for name in "ab"]
    folders = {"a": {(255, 0, 0), (0, 255, 0)}, "b": {(0, 0, 255), (255, 255, 0), (0, 255, 255)}}
    for name, shades in folders.items():
        for number, shade in enumerate(shades):
            write(f"{name}/-picture {number}.ppm", b"P6 32 32 255\n" + bytes(shade) * 32 * 32)
    write("folders.map", "a = [a]\nb = [b]\n")
    return ["-S", ",".join(agent.url for agent in agents)], folders


def test_the_thumbnail_example(pictures):
    nodes, folders = pictures
    command = [EXAMPLES / "master/contact_sheet.py", *nodes, "--folders", "folders.map", "--pattern", "*.ppm"]
    log = run(*command)[1]
    assert "[a] putting 2 images" in log and "[b] putting 3 images" in log
    assert {name: colours(f"{name}/sheet.png") for name in folders} == folders
    assert "--overwrite replaces it" in run(*command, status=1)[1]
    run(*command, "--overwrite", "Yes")


def test_the_example_pipeline_is_killed_and_resumed(pictures):
    nodes, folders = pictures
    gate = f'#!/bin/sh\necho $$ >> pids\n[ -e go ] || exec sleep 600\nexec {shutil.which("montage")} "$@"\n'
    os.chmod(write("montage", gate), 0o755)
    settings = "folders = folders.map\npattern = *.ppm\nmontage = ./montage\n"
    command = [EXAMPLES / "album.py", write("night.parset", settings + "size = 16"), *nodes, "--node-timeout", "2"]
    pipeline = start(*command)
    wait_until(lambda: len(lines("pids")) == 2, 60)
    pipeline.kill()
    assert finish(pipeline, -9)[1].count("shrank") == 2
    wait_until(lambda: not any(is_alive(int(pid)) for pid in lines("pids")))
    write("go", "")
    log = run(*command)[1]
    assert "shrink is done already" in log and "shrank" not in log and "5 pictures are on 2 sheets" in log
    assert {name: colours(f"{name}/sheet.png") for name in folders} == folders
    write("night.parset", settings + "size = 8")
    log = run(*command)[1]
    assert "running shrink again: its input size has changed" in log and log.count("putting") == 2
