"""A real one-node Slurm, in a network namespace that has only loopback."""

import getpass
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import MARK, missing, needs, wait_until

TUNED = ("SchedulerParameters=batch_sched_delay=0,sched_min_interval=0", "Epilog=/bin/true")
_STAND_IN_GPUS = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random")
# Slurm's resolver wants an address other than 127.0.0.1 on some interface.
_NAMESPACE = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && echo ready && exec cat"
# An ordinary user makes the network in a user namespace, and runs the daemons under their own name.
_AS_ONESELF = ["--map-current-user", "--keep-caps"] if os.geteuid() else []


class Slurm:
    """Its node is `localhost`, and its default partition `short`. Use it in a `with` statement.

    Whatever talks to it must be started behind `prefix`.
    """

    def __init__(self, cpus=2, gpus=0, settings=TUNED, accounting=False, gpu_flags=""):
        needs("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
        if accounting:
            needs("slurmdbd", "mariadbd")
        self._shape, self._accounting = (cpus, gpus, settings), accounting
        self._gpu_flags = gpu_flags and f" Flags={gpu_flags}"
        self._daemons = []

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="slurm-")  # short, since it holds sockets
        self.folder = Path(self._scratch.name)
        self._holder = subprocess.Popen(
            ["unshare", *_AS_ONESELF, "--net", "--uts", "sh", "-c", _NAMESPACE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._daemon_environment(),
        )
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--net", "--uts"]
        self.prefix += ["--user", "--preserve-credentials"] if _AS_ONESELF else []
        self.prefix += ["env", f"SLURM_CONF={self.folder}/slurm.conf"]
        try:
            if self._holder.stdout.readline() != b"ready\n":
                missing("root, or user namespaces")
            self._start()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.run("scancel", "--me", "--full", "--signal=KILL", status=None)
            self.run("scancel", "--me", status=None)
            wait_until(lambda: not self.jobs(), 60, "Slurm's jobs to end")
        finally:
            self._stop()

    def run(self, *command, status=0, **options):
        """Runs a command in the namespace. `status=None` accepts any."""
        options = {"text": True, "capture_output": True, "timeout": 120, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run([*self.prefix, *map(str, command)], **options)
        assert status in (None, done.returncode), f"status {done.returncode}: {done.stderr}"
        return done

    def jobs(self, *options):
        """The state of each job that has not ended, by id."""
        return dict(
            line.split()
            for line in self.run("squeue", "-h", "-o", "%i %T", *options).stdout.splitlines()
            if line[:1].isdigit()
        )

    def add_cluster(self, name):
        """A second one, which the commands find through the accounting. It has the same node and partition."""
        folder = self.folder / name
        folder.mkdir()
        settings = (self.folder / "slurm.conf").read_text().replace("ClusterName=test", f"ClusterName={name}")
        for own in ("state", "spool", "slurmctld.pid", "slurmd.pid"):
            settings = settings.replace(f"{self.folder}/{own}", f"{folder}/{own}")
        (folder / "slurm.conf").write_text(settings + "SlurmctldPort=7817\nSlurmdPort=7818\n")
        shutil.copy(self.folder / "gres.conf", folder)
        for own in ("state", "spool"):
            (folder / own).mkdir()
        self._daemon("slurmctld", "-D", "-f", folder / "slurm.conf", folder=folder)
        wait_until(lambda: "Running as primary" in (folder / "slurmctld.out").read_text(), 60, "slurmctld")
        self._daemon("slurmd", "-D", "-f", folder / "slurm.conf", folder=folder)
        wait_until(lambda: "idle" in self.run("sinfo", "-h", "-M", name, status=None).stdout, 60, "slurmd")

    def _start(self):
        folder = self.folder
        self._configure(*self._shape)
        self.run("/usr/sbin/mungekey", "-c", "-k", folder / "munge.key")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "seed", "pid", "log")]
        self._daemon("munged", "-Ff", "-S", f"{folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 60, "munged")
        if self._accounting:
            self._start_accounting()
        self._daemon("slurmctld", "-D")
        wait_until(lambda: "Running as primary" in (folder / "slurmctld.out").read_text(), 60, "slurmctld")
        self._daemon("slurmd", "-D")
        wait_until(
            lambda: self.run("sinfo", "-h", "-o", "%t", status=None).stdout.split()[:1] == ["idle"], 60, "slurmd"
        )

    def _start_accounting(self):
        """What sacct reads. The database has no users, and listens inside the namespace alone."""
        folder, user = self.folder, getpass.getuser()
        (folder / "database").mkdir()
        server = f"--no-defaults --user={user} --datadir={folder}/database --socket={folder}/database.socket"
        small = "--innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0"
        self._daemon("mariadbd", *server.split(), *small.split(), "--skip-grant-tables", "--bind-address=127.0.0.1")
        wait_until(lambda: "ready for connections" in (folder / "mariadbd.out").read_text(), 60, "mariadbd")
        munge = f"socket={folder}/munge.socket"
        (folder / "slurmdbd.conf").touch(0o600)
        (folder / "slurmdbd.conf").write_text(
            f"AuthInfo={munge}\nDbdHost=localhost\nSlurmUser={user}\nPidFile={folder}/slurmdbd.pid\n"
            "StorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\n"
        )
        with open(folder / "slurm.conf", "a") as settings:
            settings.write("AccountingStorageType=accounting_storage/slurmdbd\nAccountingStoreFlags=job_comment\n")
            settings.write(f"AccountingStoragePass={folder}/munge.socket\nJobAcctGatherType=jobacct_gather/linux\n")
        self._daemon("slurmdbd", "-D")
        wait_until(lambda: " started" in (folder / "slurmdbd.out").read_text(), 60, "slurmdbd")

    def _configure(self, cpus, gpus, settings):
        folder = self.folder
        lines = [
            "ClusterName=test",
            f"SlurmUser={getpass.getuser()}",
            f"SlurmdUser={getpass.getuser()}",
            "SlurmctldHost=localhost",
            f"AuthInfo=socket={folder}/munge.socket",
            f"StateSaveLocation={folder}/state",
            f"SlurmdSpoolDir={folder}/spool",
            f"SlurmctldPidFile={folder}/slurmctld.pid",
            f"SlurmdPidFile={folder}/slurmd.pid",
            "MailProg=/bin/true",
            "ProctrackType=proctrack/pgid",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU",
            "SlurmdParameters=config_overrides",
            *(["GresTypes=gpu"] if gpus else []),
            f"NodeName=localhost CPUs={cpus} RealMemory=8000" + (f" Gres=gpu:{gpus}" if gpus else ""),
            "PartitionName=short Nodes=ALL Default=YES State=UP",
            *settings,
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "gres.conf").write_text(
            "".join(f"Name=gpu File={path}{self._gpu_flags}\n" for path in _STAND_IN_GPUS[:gpus])
        )
        for name in ("state", "spool"):
            (folder / name).mkdir()

    def _daemon(self, name, *arguments, folder=None):
        folder = folder or self.folder
        with open(folder / f"{name}.out", "wb") as log:
            self._daemons.append(
                subprocess.Popen(
                    [*self.prefix, f"SLURM_CONF={folder}/slurm.conf", name, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self.folder,
                    env=self._daemon_environment(),
                )
            )

    def _daemon_environment(self):
        """The daemons may outlast a test, so they do not carry its mark."""
        return {**{k: v for k, v in os.environ.items() if k != MARK}, "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}

    def _stop(self):
        for process in (*reversed(self._daemons), self._holder):
            process.kill()
            process.communicate()
        self._scratch.cleanup()
