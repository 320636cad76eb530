"""Runs a job on two agents on this machine, and kills one of them midway.

Nothing is lost: the killed agent's tasks move, and each task's output comes out once, in order.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BIN = Path(sys.executable).parent
TASKS = 16
TASK = "sleep 0.4; echo task {} ran on $JOBMESH_NODE, attempt $JOBMESH_ATTEMPT"


def start_agent(name: str) -> tuple[subprocess.Popen[str], str]:
    options = ["--name", name, "--slots", "2", "--listen", "tcp:0:interface=127.0.0.1"]
    agent = subprocess.Popen([BIN / "twistd", "-n", "--pidfile=", "agent", *options], stdout=subprocess.PIPE, text=True)
    for line in agent.stdout:
        if address := re.search(r"slots on (\S+)", line):
            print(f"agent {name} listens on {address[1]}")
            return agent, f"agent://{address[1]}"
    sys.exit(f"agent {name} did not start")


def main() -> None:
    subprocess.run([BIN / "jobmesh", "init"], check=True, stdout=subprocess.DEVNULL)
    agents = dict(map(start_agent, "ab"))
    try:
        nodes, values = ",".join(agents.values()), [str(number) for number in range(1, TASKS + 1)]
        print(f"\n$ jobmesh run -k -S {nodes} '{TASK}' ::: $(seq {TASKS})", flush=True)
        run = subprocess.Popen(
            [BIN / "jobmesh", "run", "-k", "-S", nodes, TASK, ":::", *values], stdout=subprocess.PIPE, text=True
        )
        printed = []
        for line in run.stdout:
            print(line, end="", flush=True)
            printed.append(line.split()[1])
            if len(printed) == 4:
                print("--- kill -9 agent b ---", flush=True)
                list(agents)[1].kill()
        if run.wait() or printed != values:
            sys.exit("the run went wrong")
        print(f"\nAll {TASKS} tasks gave their output once.")
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["JOBMESH_HOME"] = home
        os.environ.pop("JOBMESH_CONTROLLER", None)
        main()
