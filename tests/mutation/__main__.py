"""Plants one small bug at a time in the two cores, and says which of them no unit test and no seed notices.

A mutant meets only the checks that reach its line, and only until one fails. What caught it is noted in build/, and
is tried first the next time.
"""

import argparse
import gc
import hashlib
import json
import os
import resource
import signal
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import hypothesis
import pytest
from _pytest.runner import runtestprotocol

from tests.mutation.mutants import mutants_of
from tests.simulation.scenario import simulate

CONTROLLER = ["core", "model", "scheduler", "job_commands", "job_conditions", "task_numbers", "unplaceable_tasks"]
CONTROLLER += ["node_registry", "leases", "agent_reports", "placement", "node_capacity", "ready_queue", "fit"]
CONTROLLER += ["failing_nodes", "recovery", "wait_reasons"]
AGENT = ["core", "supervisor", "dispatcher", "capacity", "reporter", "model"]
MODULES = [import_module(f"jobmesh.controller.core.{name}") for name in CONTROLLER]
MODULES += [import_module(f"jobmesh.agent.core.{name}") for name in AGENT]
UNIT_TESTS = ["tests/controller/core", "tests/agent/core"]
ROOT = Path(__file__).parents[2]
NOTES = ROOT / "build" / "mutation"
MOST_MEMORY = 2**31


class Check:
    def __init__(self, name, passes):
        self.name, self.passes = name, passes
        self.lines = {}  # that it reaches, by file
        self.seconds = 0.0

    def trace(self):
        reached = {module.__file__: set() for module in MODULES}

        def note(frame, event, argument):
            reached[frame.f_code.co_filename].add(frame.f_lineno)
            return note

        began = time.process_time()
        sys.settrace(lambda frame, *_: note if frame.f_code.co_filename in reached else None)
        passed = self.passes()
        sys.settrace(None)
        if not passed:
            sys.exit(f"{self.name} fails with no bug planted")
        self.lines, self.seconds = reached, time.process_time() - began


def _test_passes(item):
    return not any(report.failed for report in runtestprotocol(item, log=False))


def _seed_passes(seed):
    try:
        simulate(seed)
    except Exception:
        return False
    return True


def _traced_seeds(count):
    """Tracing is slow, so what it finds is kept until the cores or the simulation change."""
    sources = [Path(module.__file__) for module in MODULES] + sorted((ROOT / "tests" / "simulation").glob("*.py"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    path = NOTES / f"lines-{digest}.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    checks = [Check(f"seed {seed}", partial(_seed_passes, seed)) for seed in range(count)]
    for check in checks:
        if check.name in known:
            check.seconds, lines = known[check.name]
            check.lines = {file: set(numbers) for file, numbers in lines.items()}
        else:
            check.trace()
            known[check.name] = check.seconds, check.lines
    path.write_text(json.dumps(known, default=sorted))
    return checks


def _catcher(mutant, checks):
    """The name of the first check that fails or hangs, if any does."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
            signal.signal(signal.SIGPROF, lambda *_: sys.exit())
            mutant.plant()
            for check in checks:
                os.write(writing, f"{check.name}\n".encode())
                signal.setitimer(signal.ITIMER_PROF, 1 + 3 * check.seconds, 0.5)
                if not check.passes():
                    break
            else:
                os.write(writing, b"\n")
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        tried = pipe.read().splitlines()
    os.waitpid(child, 0)
    assert tried, f"{mutant.name} could not be planted"
    return tried[-1]


class Campaign:
    """A plugin, so that pytest collects the unit tests once for all mutants."""

    def __init__(self, options):
        self._options = options
        self._path = NOTES / "catchers.json"
        self._catchers = json.loads(self._path.read_text()) if self._path.exists() else {}

    def _checks_for(self, mutant, tests, seeds):
        def breadth(seed):
            return len(seed.lines[mutant.file].intersection(mutant.lines_of_function))

        tests, seeds = ([check for check in some if mutant.line in check.lines[mutant.file]] for some in (tests, seeds))
        proven = [check for check in tests + seeds if check.name == self._catchers.get(mutant.name)]
        seeds.sort(key=lambda seed: (-breadth(seed), seed.seconds))
        return proven + sorted(tests, key=lambda test: test.seconds) + seeds[: self._options.tries]

    def pytest_runtestloop(self, session):
        tests = [Check(item.nodeid, partial(_test_passes, item)) for item in session.items]
        for test in tests:
            test.trace()
        seeds = _traced_seeds(self._options.seeds)
        mutants = [mutant for module in MODULES for mutant in mutants_of(module)]
        chosen = [mutant for mutant in mutants if self._options.pattern in mutant.name]
        if self._options.survivors:
            chosen = [mutant for mutant in chosen if not self._catchers.get(mutant.name)]
        gc.freeze()  # or else each child would copy the heap, and might be taken to hang
        caught = 0
        for mutant in chosen:
            checks = self._checks_for(mutant, tests, seeds)
            catcher = self._catchers[mutant.name] = _catcher(mutant, checks)
            self._path.write_text(json.dumps(self._catchers))
            caught += bool(catcher)
            if not catcher:
                print(f"{'survived' if checks else 'not reached'}: line {mutant.line} of {mutant.name}", flush=True)
        print(f"{caught} caught of {len(chosen)} tried, of {len(mutants)} mutants")
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="only mutants with this in their name, such as NodeRegistry"
    )
    parser.add_argument("--seeds", type=int, default=400, help="how many seeds to choose from")
    parser.add_argument("--tries", type=int, default=20, help="how many of them a mutant meets")
    parser.add_argument("--survivors", action="store_true", help="leave out those that were caught the last time")
    hypothesis.settings.register_profile("no shrinking", phases=[hypothesis.Phase.generate])
    hypothesis.settings.load_profile("no shrinking")
    NOTES.mkdir(parents=True, exist_ok=True)
    files = [str(ROOT / folder) for folder in UNIT_TESTS]
    flags = ["--noconftest", "-qs", "--tb=no", "--timeout=0", "-Wignore", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*flags, *files], [Campaign(parser.parse_args())]))
