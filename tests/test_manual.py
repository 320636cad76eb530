"""The examples of the pages on meshes and queues, and the links of every page."""

import re
import shlex
import subprocess

from tests.support.daemons import Agent
from tests.support.docs import example
from tests.support.processes import ROOT, jobmesh


def test_a_queue_that_stays_up():
    done = subprocess.run(["bash", "-ec", example("docs/queue.md", "sh", "--detach")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("1 failed\n") and done.stdout.endswith("checking /etc\nchecking missing\n")


def test_setting_up_a_mesh(tmp_path):
    subprocess.run(example("docs/mesh.md", "sh", "init"), shell=True, check=True, capture_output=True)
    agent = Agent(tmp_path / "log", shlex.split(example("docs/mesh.md", "sh", "twistd").replace("7811", "0"))[3:])
    try:
        assert jobmesh("run", "-S", agent.url, "echo $JOBMESH_NODE", ":::", "x").stdout == "a x\n"
    finally:
        agent.stop()


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
