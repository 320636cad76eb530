"""The lists in `controller/nodes/ssh/bundle.py` hold all that the agent imports, on a host with only the bundle."""

import io
import json
import subprocess
import sys
import zipfile

from jobmesh.controller.nodes.ssh.bundle import bundle

# These serve TLS, Perspective Broker and twistd, none of which an agent over ssh uses.
NOT_OVER_SSH = ("OpenSSL", "cryptography", "twisted.application", "twisted.cred", "twisted.spread")
IMPORT_ALL = """
import importlib, json, sys
sys.path[:0] = [".", "lib"]
missing = {}
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing[name] = error.name
print(json.dumps(missing))
"""


def test_every_module_of_the_agent_can_be_imported_from_the_bundle_alone(tmp_path):
    with zipfile.ZipFile(io.BytesIO(bundle().archive())) as archive:
        archive.extractall(tmp_path)
        ours = [name for name in archive.namelist() if name.startswith(("jobmesh/agent/", "jobmesh/protocols/"))]
    modules = [name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in ours]
    assert "jobmesh.agent.daemon" in modules
    command = [sys.executable, "-I", "-S", "-B", "-c", IMPORT_ALL, *modules]
    missing = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert {name: needed for name, needed in missing.items() if needed not in NOT_OVER_SSH} == {}
    assert not missing.keys() & {"jobmesh.agent.local_main", "jobmesh.agent.daemon", "jobmesh.agent.ssh_bootstrap"}
