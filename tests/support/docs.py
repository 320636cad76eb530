"""The examples in the manual, for tests to run."""

import re

from tests.support.processes import ROOT


def examples(page, language):
    """The page's fenced blocks in that language, in order."""
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def example(page, language, containing):
    (found,) = [text for text in examples(page, language) if containing in text]
    return found
