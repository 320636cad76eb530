"""Inputs that each front end spells in its own way: files and dependencies. Each goes from a size to a `Trial`."""

import os
from collections import Counter
from pathlib import Path

from benchmarks.matrix_parts.front_ends import Trial, build, each_of, printed, program, recipe_command, written
from benchmarks.matrix_parts.inputs import short_tasks


def numbers(count):
    return short_tasks(count).expected_lines()


def small_files(count):
    os.mkdir("in")
    for number in range(count):
        Path(f"in/{number}").write_text(f"{number}\n")
    return numbers(count)


def elsewhere():
    """A directory for the tasks that is not the caller's, so that files must travel."""
    os.mkdir("node")
    return os.path.abspath("node")


def run_with_a_file_each(count, link):
    moved = f"--workdir {elsewhere()} --transferfile in/{{}} --return out/{{}} --cleanup"
    os.mkdir("node/out")
    command = f"seq 0 {count - 1} | jobmesh run {link.options} {moved} cp in/{{}} out/{{}}"
    return Trial(command, small_files(count), written)


def spawn_with_a_file_each(count, link):
    command = program("spawn_with_files", link, count=count, cwd=elsewhere())
    os.mkdir("node/out")
    return Trial(command, small_files(count), written)


def spawn_with_a_folder(count, link):
    return Trial(program("spawn_with_folder", link, cwd=elsewhere()), small_files(count), written)


def make_from_many_sources(count, link):
    rule = f"out/all: {each_of('in/%d', count)}\n    cat ${{SOURCES}} > ${{TARGET}}\n"
    return build(rule, link, small_files(count))


def make_chain(depth, link):
    """Each link adds one to what the last wrote, so any other order gives other numbers."""
    add = "read n < ${SOURCES}; echo $((n + 1)) > ${TARGET}"
    links = "".join(f"[link{n}]\nout/{n}: out/{n - 1}\n    {add}\n" for n in range(1, depth))
    return build(f"DEFAULT: out/{depth - 1}\n[first]\nout/0:\n    echo 0 > ${{TARGET}}\n{links}", link, numbers(depth))


def make_fan(width, link):
    rules = (
        f"out/all: {each_of('blade/%d', width)}\n    cat ${{SOURCES}} > ${{TARGET}}\n"
        "[blade]\nblade/(.*): hub\n    cp hub ${TARGET}\n[hub]\nhub:\n    echo hub > hub\n"
    )
    return build(rules, link, Counter({b"hub\n": width}))


def make_with_includes(count, link):
    """Each part has a rule, and includes the same settings."""
    os.mkdir("parts")
    Path("parts/common.ini").write_text("".join(f"setting{n} = {n}\n" for n in range(20)) + "say = /bin/echo\n")
    for n in range(count):
        Path(f"parts/{n}.ini").write_text(f"include common.ini\n[part{n}]\nout/{n}:\n    ${{say}} {n} > ${{TARGET}}\n")
    includes = "".join(f"include parts/{n}.ini\n" for n in range(count))
    return build(f"{includes}DEFAULT: {each_of('out/%d', count)}\n", link, numbers(count))


def submit_graph(jobs, link, expected):
    """Each job is the indices of those that it waits for, and its command."""
    link.start_controller()
    os.mkdir("out")
    return Trial(program("submit_graph", link, jobs=jobs), expected, written)


def submit_chain(depth, link):
    links = [([n - 1], f"read n < out/{n - 1}; echo $((n + 1)) > out/{n}") for n in range(1, depth)]
    return submit_graph([([], "echo 0 > out/0"), *links], link, numbers(depth))


def submit_fan(width, link):
    blades = [([0], f"cp hub blade/{n}") for n in range(width)]
    jobs = [([], "mkdir blade; echo hub > hub"), *blades, (list(range(1, width + 1)), "cat blade/* > out/all")]
    return submit_graph(jobs, link, Counter({b"hub\n": width}))


def pipeline(steps, link):
    return Trial(recipe_command(link, steps=steps), numbers(steps), printed)
