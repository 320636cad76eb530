"""Runs benchmarks in a network that has only loopback, and writes what they print into docs/performance.md.

A benchmark is a module here that has a `main`. Its `PEERS` are installed first, while there is still a network.
"""

import argparse
import compileall
import datetime
import importlib
import os
import platform
import re
import subprocess
import sys
import time

from benchmarks.support import isolation, page, virtualenvs
from benchmarks.support.common import ROOT

ONLY_BY_NAME = {"soak"}
RUN_MAIN = "import importlib, sys; importlib.import_module(sys.argv[1]).main(*sys.argv[2:])"


def known_benchmarks():
    sources = sorted((ROOT / "benchmarks").glob("[a-z]*.py"))
    return [path.stem for path in sources if re.search(r"^def main\(", path.read_text(), re.MULTILINE)]


def parse_arguments():
    known = known_benchmarks()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME[:PART...]",
        default=[name for name in known if name not in ONLY_BY_NAME],
        help=f"of {', '.join(known)}; the figures of a part are not written",
    )
    parser.add_argument("--no-write", action="store_true", help="only print")
    parser.add_argument("--quick", action="store_true", help="only print, and use small sizes, to try the code")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    options.chosen = [name.split(":") for name in options.names]
    if unknown := [name for name, *_ in options.chosen if name not in known]:
        parser.error(f"there is no benchmark called {', '.join(unknown)}")
    return options


def prepare(name):
    """Whatever fails here fails again when the benchmark runs, and is counted then."""
    try:
        for peer in getattr(importlib.import_module(f"benchmarks.{name}"), "PEERS", ()):
            virtualenvs.install(peer)
    except Exception as error:
        print(f"Could not prepare {name}: {error}", file=sys.stderr)


def run(name, parts, write):
    """In a process of its own, so that it inherits no memory, thread or reactor from the one before."""
    command = [sys.executable, "-u", "-c", RUN_MAIN, f"benchmarks.{name}", *parts]
    env = {**os.environ, "JOBMESH_BENCH_WRITES": "1" if write else ""}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
        printed = "".join(print(line, end="", flush=True) or line for line in process.stdout)
    if process.returncode:
        raise RuntimeError(f"it ended with status {process.returncode}")
    if write:
        page.write_section(name, f"{printed.strip()}\n\nMeasured on {datetime.date.today()}: {machine()}.")


def machine():
    return f"{platform.machine()}, {len(os.sched_getaffinity(0))} CPUs, Python {platform.python_version()}"


def run_all(options):
    """Returns the names of those that failed."""
    failed = []
    for name, *parts in options.chosen:
        print(f"\n## {name}", flush=True)
        began = time.monotonic()
        try:
            run(name, parts, write=not (options.no_write or options.quick or parts))
        except (RuntimeError, page.NoMarkers) as error:
            failed.append(name)
            print(f"\n{name} failed: {error}", file=sys.stderr)
        print(f"\n{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return failed


if __name__ == "__main__":
    options = parse_arguments()
    if not options.isolated:
        for name, *_ in options.chosen:
            prepare(name)
        for folder in ("jobmesh", "jobmesh/agent", "jobmesh/controller", "jobmesh/protocols"):
            compileall.compile_dir(ROOT / folder, quiet=1)
        isolation.exec_on_loopback([sys.executable, "-m", "benchmarks", "--isolated", *sys.argv[1:]])
    isolation.require_loopback_only()
    if options.quick:
        os.environ["JOBMESH_BENCH_QUICK"] = "1"
    print(machine())
    if failed := run_all(options):
        sys.exit(f"Failed: {', '.join(failed)}")
