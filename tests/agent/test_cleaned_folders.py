"""TMPDIR and ~/.cache are emptied, removed or mounted noexec under a running jobmesh."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jobmesh import Cluster
from tests.support import recipes
from tests.support.batch import submit
from tests.support.namespaces import as_root
from tests.support.processes import is_alive, jobmesh, kill, lines, wait_until

CLEANINGS = ['test -z "$TMPDIR" || rm -rf "$TMPDIR"/*', 'rm -rf "$TMPDIR"']


@pytest.fixture(autouse=True)
def tmpdir(tmp_path, monkeypatch):
    """The test's own process has one too, so a `Cluster`'s caller loses it as well."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    return folder


def with_a_systems_srun(monkeypatch):
    Path("system").mkdir()
    Path("system/srun").write_text("#!/bin/sh\necho the wrong srun\n")
    Path("system/srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.path.abspath('system')}:{os.environ['PATH']}")


@pytest.mark.parametrize("clean", CLEANINGS, ids=["emptied", "removed"])
def test_an_array_and_its_srun_outlive_a_cleaning(monkeypatch, clean):
    with_a_systems_srun(monkeypatch)
    jobmesh("up", "-S", "2/:")
    long_script = f"#!/bin/sh\n{clean}\n#{'x' * 600_000}\necho $SLURM_ARRAY_TASK_ID >> done\n"
    submit("-W", "-a", "1-200", "-o", "/dev/null", input=long_script)
    assert sorted(map(int, lines("done"))) == list(range(1, 201))
    submit("-W", "-o", "out", "--wrap", f"srun echo before; {clean}; srun echo after")
    assert lines("out") == ["before", "after"]


@pytest.mark.parametrize("clean", CLEANINGS, ids=["emptied", "removed"])
def test_large_arguments_input_and_output_outlive_a_cleaning(clean):
    def measure(data):
        subprocess.run(clean, shell=True, check=True)
        return data

    large = [bytes([number]) * size for number, size in enumerate([100_000, 3_000_000] * 4)]
    with Cluster(slots=2) as cluster:
        for _ in range(2):
            futures = [cluster.submit(measure, data) for data in large]
            assert [future.result(60) for future in futures] == large
            processes = [cluster.spawn(f"{clean}; cat", stdin=data) for data in large]
            assert [process.result(60).stdout for process in processes] == large


@pytest.mark.parametrize("clean", CLEANINGS, ids=["emptied", "removed"])
@pytest.mark.parametrize("grouping", ["--group", "-u"])
def test_long_output_of_a_run_outlives_a_cleaning(clean, grouping):
    done = jobmesh("run", "-j1", grouping, f"seq {{}}; {clean}", ":::", "30000", "400000", "30000")
    assert done.stdout.split() == [str(n) for count in (30000, 400000, 30000) for n in range(1, count + 1)]


def test_a_standing_agent_goes_on_when_its_tmpdir_has_been_removed(mesh, tmpdir):
    jobmesh("up", "-S", mesh.agent().url)
    line = ["run", "--controller", "home", "--pipe", "--block", "5M", "cat"]
    for _ in range(2):
        assert jobmesh(*line, input="x\n" * 2_000_000, env={**os.environ, "TMPDIR": "/tmp"}).stdout == "x\n" * 2_000_000
        shutil.rmtree(tmpdir, ignore_errors=True)


@as_root
def test_srun_is_ours_where_no_temporary_folder_allows_programs(mesh, monkeypatch, tmpdir):
    with_a_systems_srun(monkeypatch)
    noexec = "for d in $TMPDIR /var/tmp /dev/shm /tmp; do mount --rbind $d $d; mount -o remount,bind,noexec $d; done"
    programs = [sys.prefix, os.path.abspath("system")]  # These may lie under /tmp.
    kept = " ".join(f"mount --bind {folder} {folder}; mount -o remount,bind,exec {folder};" for folder in programs)
    agent = mesh.agent(prefix=["unshare", "--mount", "sh", "-ec", f'{noexec}; {kept} exec "$@"', "sh"])
    jobmesh("up", "-S", agent.url)
    submit("-W", "-o", "out", "--wrap", "srun echo ours")
    assert lines("out") == ["ours"]


def test_an_ssh_agent_outlives_its_cache(sshd, tmp_path):
    cache = tmp_path / "cache"
    sshd.host(XDG_CACHE_HOME=cache)
    jobmesh("up", "-S", "1/host1")
    attached = ["run", "--controller", "home"]
    fork_server = jobmesh(*attached, f"rm -r {cache}; cut -d' ' -f4 /proc/$PPID/stat; :", ":::", "x").stdout
    kill(int(fork_server))
    wait_until(lambda: not is_alive(int(fork_server)))
    Path("words").write_text("staged\n")
    assert jobmesh(*attached, "--transfer", "--cleanup", "cat", ":::", "words").stdout == "staged\n"
    script = recipes.recipe_script(
        f"""
        job = ComputeJob("host1", {recipes.node_script("self.outputs['said'] = 'script'")!r})
        print(self._schedule_jobs([job])[0].results["said"])
        """
    )
    assert recipes.run(script, "--controller", "home")[0] == "script\n"
    tag = ["-c", "import sys; print(sys.version_info[:2])"]
    if subprocess.check_output(["/usr/bin/python3", *tag]) == subprocess.check_output([sys.executable, *tag]):
        with Cluster.connect() as cluster:
            assert cluster.submit(lambda: os.environ["JOBMESH_NODE"]).result(60) == "host1"
    assert sshd.hosts["host1"].logins == 1 and not cache.exists()
