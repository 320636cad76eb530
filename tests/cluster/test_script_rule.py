"""Random programs against a model of the rule for what a worker sees. JOBMESH_EXAMPLES sets how many."""

import itertools
import os
import sys
import types

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from jobmesh import Pool
from jobmesh.cluster.modules import own_modules
from tests.cluster.script_machine import Library, ScriptMachine
from tests.support.processes import ROOT

EXAMPLES = int(os.environ.get("JOBMESH_EXAMPLES", 60))
EXAMPLES_PER_POOL = 15


class Pools:
    def __init__(self, processes):
        self.examples, self.begun = itertools.count(), 0
        self._processes, self._pool, self._turns_left = processes, None, 0

    def get(self, initializer, argument):
        self.begun += 1
        if initializer or not self._turns_left:
            self.close()
            self._pool, self._turns_left = Pool(self._processes, initializer, [argument]), EXAMPLES_PER_POOL
        self._turns_left -= 1
        self._pool.apply(abs, [0])
        return self._pool

    def close(self):
        if self._pool is not None:
            self._pool.terminate()


@pytest.mark.timeout(max(240, 2 * EXAMPLES))
@pytest.mark.parametrize("standing", [False, True])
def test_random_programs(standing, mesh, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # A reload would take the bytecode of the same second.
    monkeypatch.syspath_prepend(tmp_path)
    # Or else each pool would read and ship all the tests, which takes longer than its examples do.
    monkeypatch.setattr(own_modules, "_STANDARD", (own_modules._STANDARD, f"{ROOT}/"))
    if standing:
        mesh.controller("-S", mesh.agent(slots=1).url)
        monkeypatch.setenv("JOBMESH_CONTROLLER", "home")
    pools, library = Pools(None if standing else 1), Library()
    machine = seed(int(os.environ.get("JOBMESH_SEED", standing)))(lambda: ScriptMachine(pools, library))
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    try:
        run_state_machine_as_test(machine, settings=settings(max_examples=EXAMPLES, stateful_step_count=20, **options))
    finally:
        pools.close()
        del sys.modules["lib"]
    assert pools.begun >= EXAMPLES
