"""Runs the benchmarks that are named, or all. Each is a module here that has a `main`."""

import compileall
import importlib
import os
import pkgutil
import platform
import sys

import benchmarks
from benchmarks.common import ROOT

for folder in ("jobmesh", "jobmesh/agent", "jobmesh/controller", "jobmesh/protocols"):
    compileall.compile_dir(ROOT / folder, quiet=1)
print(f"{platform.machine()}, {len(os.sched_getaffinity(0))} CPUs, Python {platform.python_version()}")
for name in sys.argv[1:] or [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]:
    if name != "__main__" and hasattr(module := importlib.import_module(f"benchmarks.{name}"), "main"):
        module.main()
