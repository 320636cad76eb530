"""The examples in the manual, for tests to run. `test_manual.py` fails for any that no test asks for."""

import ast
import functools
import re
import textwrap

from tests.support.processes import ROOT

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page):
    """The language and the text of each fenced block of the page, in order."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [(language, textwrap.dedent(text)) for language, text in found]


def examples(page, language):
    return [text for its_language, text in blocks(page) if its_language == language]


def example(page, language, containing):
    (found,) = [text for text in examples(page, language) if containing in text]
    return found


@functools.cache
def requests_in(source):
    """The arguments of each `example(...)` and `examples(...)`, where they are literals or constants of the module."""
    if not re.search(r"\bexamples?\(", source):
        return []
    module = ast.parse(source)
    constants = {ast.unparse(line.targets[0]): line.value for line in module.body if isinstance(line, ast.Assign)}
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call)]
    counted = [call.args[0] for call in calls if ast.unparse(call.func) == "len"]
    requests = []
    for call in calls:
        if ast.unparse(call.func) in ("example", "examples") and call not in counted:
            arguments = [constants.get(ast.unparse(argument), argument) for argument in call.args]
            if all(isinstance(argument, ast.Constant) for argument in arguments):
                requests.append([argument.value for argument in arguments])
    return requests


def not_run(page, sources):
    """The page's blocks that none of these test modules asks for. Diagrams and samples of output are left out."""
    asked = set()
    for request in (request for source in sources for request in requests_in(source) if request[0] == page):
        asked.update([example(*request)] if len(request) == 3 else examples(*request))
    return [text for language, text in blocks(page) if language not in ("text", "mermaid") and text not in asked]


def sources_of_tests():
    return [path.read_text() for path in ROOT.glob("tests/**/test_*.py")]


if __name__ == "__main__":
    for page in PAGES:
        for text in not_run(page, sources_of_tests()):
            print(f"{page}: no test runs {text[:70]!r}")
