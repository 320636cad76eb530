"""`slurm://` nodes at a site with several partitions, two clusters and AMD GPUs."""

import os
import signal
import subprocess
import sys

import pytest

from jobmesh.controller.nodes.slurm.commands import SqueueJob
from tests.support.processes import BIN, lines, wait_until
from tests.support.slurm import TUNED, Slurm

PARTITIONS = ("PartitionName=long Nodes=ALL", "PartitionName=tiny Nodes=ALL MaxTime=1")


@pytest.fixture(scope="module")
def site():
    with Slurm(cpus=2, gpus=3, gpu_flags="amd_gpu_env", settings=(*TUNED, *PARTITIONS), accounting=True) as slurm:
        slurm.add_cluster("other")
        yield slurm


def start(site, spelling, *arguments, **variables):
    command = [*site.prefix, BIN / "jobmesh", "run", "-S", spelling, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, env={**os.environ, **variables}, **pipes)


def test_a_job_that_one_of_its_partitions_can_run_waits_for_that_one(site):
    # Only behind another job that waits in `long` does Slurm give the reason of `tiny`.
    blocker = ["sbatch", "--parsable", "--partition=long", "--exclusive", "-o", os.devnull, "--wrap", "sleep 600"]
    blockers = [site.run(*blocker).stdout.strip() for _ in range(2)]
    try:
        run = start(site, "slurm://long%2Ctiny?time=60", "echo {} $SLURM_JOB_PARTITION", ":::", "a")
        assert "is pending (" in run.stderr.readline()
    finally:
        site.run("scancel", *blockers)
    assert run.communicate(timeout=90)[0] == "a long\n"
    assert (
        "never start such a job (PartitionTimeLimit)"
        in start(site, "slurm://tiny?time=60", "true", ":::", "a").communicate(timeout=60)[1]
    )


def test_a_job_whose_nodes_may_only_be_down_is_not_given_up():
    assert not SqueueJob("PENDING", "long", "PartitionNodeLimit").is_hopeless


@pytest.mark.parametrize(
    "variables",
    [{"SBATCH_CLUSTERS": "other"}, {"SLURM_CLUSTERS": "other"}, {"SBATCH_CLUSTERS": "test", "SLURM_CLUSTERS": "other"}],
)
def test_jobs_go_to_the_cluster_that_sbatch_would_choose_and_none_is_left_there(site, variables):
    assert site.run(
        "sbatch", "--parsable", "-o", os.devnull, "--wrap", "true", env={**os.environ, **variables}
    ).stdout.endswith(";other\n")
    line = "echo {} $SLURM_CLUSTER_NAME >> recorder; sleep 600"
    run = start(site, "slurm://?nodes=2&cpus=2", line, ":::", *"abc", **variables)
    try:
        assert wait_until(lambda: lines("recorder"), 60)[0].split()[1] == "other"
        wait_until(lambda: sorted(site.jobs("-M", "other").values()) == ["PENDING", "RUNNING"])
        site.run("scontrol", "-M", "other", "hold", max(site.jobs("-M", "other"), key=int))
    finally:
        os.killpg(run.pid, signal.SIGINT)
        run.communicate(timeout=60)
    wait_until(lambda: not site.jobs("-M", "other"), 20)


def test_giving_a_job_back_spares_another_clusters_job_of_that_number(site, home):
    script = """if True:
        import os, subprocess
        from jobmesh.controller.nodes.slurm.commands import Slurm
        from jobmesh.controller.nodes.slurm.spelling import parse_allocation

        slurm = Slurm(parse_allocation("slurm://?hold"), os.environ["JOBMESH_HOME"], "tag", standing=True)
        slurm.set_up("localhost:1")
        ours = slurm.submit()
        assert list(slurm.jobs()) == [ours]
        for cluster in ("test", "other"):  # One of these gets the same number.
            command = f"SLURM_CLUSTERS={cluster} sbatch --hold -o /dev/null --wrap true"
            subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
        later = [slurm.submit() for _ in range(3)]
        for id in (ours, later.pop()):  # The second is a number that only one cluster has.
            slurm.cancel(id)
        assert sorted(id for id, job in slurm.jobs().items() if job.state == "PENDING") == sorted(later)
        print(ours)
    """
    held = ["sbatch", "--parsable", "--hold", "-o", os.devnull, "--wrap", "true"]
    latest = {name: int(site.run(*held, "-M", name).stdout.partition(";")[0]) for name in ("test", "other")}
    while len(set(latest.values())) > 1:
        behind = min(latest, key=latest.get)
        latest[behind] = int(site.run(*held, "-M", behind).stdout.partition(";")[0])
    try:
        number = site.run(
            sys.executable, "-c", script, env={**os.environ, "SLURM_CLUSTERS": "test,other"}
        ).stdout.strip()
        assert sorted(number in site.jobs("-M", name) for name in latest) == [False, True]
    finally:
        site.run("scancel", "--me", "-M", "test,other")


def test_amd_gpus_are_offered_and_handed_out(site):
    line = "echo $ROCR_VISIBLE_DEVICES ${CUDA_VISIBLE_DEVICES-unset} | tee -a recorder; "
    line += "until [ $(wc -l < recorder) = 2 ]; do sleep 0.05; done; : {}"
    run = start(site, "slurm://?cpus=2&gpus=2", "--resource", "gpus=1", line, ":::", *"ab", ROCR_VISIBLE_DEVICES="7")
    output, errors = run.communicate(timeout=60)
    assert sorted(output.splitlines()) == ["0 unset", "1 unset"], errors
    run = start(site, "slurm://", "echo {} [${ROCR_VISIBLE_DEVICES-all}]", ":::", "a", ROCR_VISIBLE_DEVICES="7")
    assert run.communicate(timeout=60)[0] == "a []\n"
