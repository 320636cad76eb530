"""Each short cut in reading a MarioFile against the plain way, and any text at all against the whole reader."""

import contextlib
import re
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from mako.template import Template as MakoTemplate

from jobmesh.make.mariofile import reader, variables
from jobmesh.make.mariofile.templates import Template
from jobmesh.make.planning.graph import Graph
from jobmesh.make.planning.patterns import Pattern, PatternIndex
from jobmesh.make.planning.plan import BuildPlan
from jobmesh.make.planning.resources import demands
from jobmesh.make.planning.rules import RuleSet
from jobmesh.protocols.errors import JobmeshError

quickly = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def made_of(words, *others, most):
    return st.lists(st.sampled_from([*words.split(), *others]), min_size=1, max_size=most).map("".join)


def text(content):
    return reader.Text(content, "file", [1])


PATTERN = made_of(
    r"a b / . \. (.*) a? b* [ab] [](] \w (a|b) | a{2} a{,1} \x61 (?!a) - (?i:A) (?#|) \(", "(?x:a#(\n)", most=4
)


@quickly
@given(st.lists(PATTERN, min_size=1, max_size=8), st.lists(made_of("a b . / - (", most=5), min_size=10, max_size=10))
def test_the_index_finds_what_trying_every_pattern_would(patterns, names):
    index = PatternIndex([Pattern(pattern, "file:1") for pattern in patterns])
    for name in (*names, "a", "b", "aa", "ab", "b/a"):
        matching = [at for at, pattern in enumerate(patterns) if re.search(f"(?<![^/])(?:{pattern})$", name)]
        assert index.last_match(name) == max(matching, default=-1)


TEMPLATE = made_of(
    r"x $ { } % ' \ ${a} ${b[1:]} ${len(b)} ${a|n} ${'}'} ${'{'} ${{1:a}[1]} ${'|#'} ${context.get('a')} ${'%s'%a}",
    *["\n", "\\\n", " ", "${ a.upper() }", "${[a + c for c in b]}", "<% a = 'c' %>", "${a if b else 1}"],
    most=5,
)


@quickly
@given(TEMPLATE)
def test_a_template_gives_what_mako_would(content):
    values, imports = {"a": "one", "b": ("x", "y")}, ["from jobmesh.make.mariofile.templates import joined"]
    try:
        mako = MakoTemplate(content, strict_undefined=True, imports=imports, default_filters=["joined"])
        expected = mako.render(**values)
    except Exception:
        expected = None
    try:
        assert Template(text(content)).render(values) == expected
    except JobmeshError:
        assert expected is None


@quickly
@given(st.dictionaries(st.sampled_from("abcde"), st.text("abcde", max_size=2)), st.sets(st.sampled_from("abcde")))
def test_variables_come_out_as_in_passes_from_top_to_bottom(uses, outer):
    known, pending = {name: name.upper() for name in outer}, dict(uses)
    for _ in uses:
        for name in list(pending):
            if known.keys() >= set(pending[name]):
                known[name] = name + "".join(known[used] for used in pending.pop(name))
    texts = {name: text(name + "".join(f"${{{used}}}" for used in uses[name])) for name in uses}
    try:
        assert dict(variables.render(texts, {name: name.upper() for name in outer})) == known and not pending
    except JobmeshError:
        assert pending


MARIOFILE = made_of(
    r"out a : = [s] [ ] # \ \1 (.*) ( ) ${ } ${a} ${TARGET} ${SOURCES} $(a) ' % <% %> <<a SHELL priority é",
    *["\n", "\n  ", "\r", " ", '"', "\udce9", "\nout: ", "\nout:\n  ", "\n[s]\n", "\na = ", "include "],
    most=12,
)


@quickly
@given(MARIOFILE, made_of("[ a = : 1 % \0 \udce9", "[resources]\n", "a = 1", "\n", " ", most=8))
def test_any_text_gives_a_plan_or_a_message(content, configuration):
    Path("mario.ini").write_text(content, "utf-8", "surrogateescape")
    Path("luigi.cfg").write_text(configuration, "utf-8", "surrogateescape")
    with contextlib.suppress(JobmeshError):
        rules = RuleSet(reader.read("mario.ini"))
        plan = BuildPlan(Graph(rules, {}, ["out"], ()), "build")
        assert all(file.command is not None for file in plan.targets)
    with contextlib.suppress(JobmeshError):
        Path("mario.ini").write_text("RESOURCES_a = 1\nout:\n")
        rule = RuleSet(reader.read("mario.ini")).find("out")
        ((name, amount, capacity),) = demands([rule])[rule].counters
        assert (name, amount) == ("a", 1) and set(str(capacity)) == {"1"}
