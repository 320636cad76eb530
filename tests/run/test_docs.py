"""The manual's examples. A comment at the end of a line is what that line prints."""

import re
import subprocess

import pytest

from jobmesh.run.options import SECTIONS
from tests.support.docs import examples
from tests.support.processes import ROOT


@pytest.mark.parametrize("script", examples("docs/run.md", "sh"), ids=lambda script: script[:30])
def test_an_example(script, request):
    if "host1" in script:
        request.getfixturevalue("sshd").host("host1")
    done = subprocess.run(["bash", "-e", "-c", script], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.stdout.splitlines() == re.findall(r"    # (.*)", script), done.stderr
    assert done.returncode == 0


def test_every_option_is_in_the_manual():
    page = (ROOT / "docs/run.md").read_text()
    for option in (option for options in SECTIONS.values() for option in options):
        assert any(re.search(rf"[ `]--?{name}\b", page) for name in option.names.split()), option.names
