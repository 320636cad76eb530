"""How fast the dashboard's pages answer with a million-task job, and what an open one costs the mesh."""

import contextlib
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.support.common import (
    agent,
    print_table,
    rotated,
    shell,
    side_by_side,
    sized,
    spread,
    wait_until,
    workplace,
)
from jobmesh import Cluster
from tests.support.dashboard import Api, chromium, submit

TASKS = sized(1_000_000, 200_000)
WINDOW_SECONDS = sized(4.0, 0.5)  # in which each page asks again at least once
ROUNDS = sized(4, 1)  # so that each state goes first once
WATCHED = ("overview", "tasks", "timeline")
_LISTED = "td.id, .tools + .empty:not(.loading)"
# Each page, what it has drawn when it is ready, and the questions that it asks.
PAGES = {
    "overview": ("/", "table", ["overview"]),
    "tasks": ("/jobs/1", "td.id", ["jobs/1/summary", "jobs/1/tasks", "jobs/1/choices"]),
    "the last tasks": (f"/jobs/1?first={TASKS - 9}", "td.id", ["jobs/1/summary", f"jobs/1/tasks?first={TASKS - 9}"]),
    "failed tasks": ("/jobs/1?state=failed", _LISTED, ["jobs/1/tasks?state=failed"]),
    "waiting tasks": ("/jobs/1?state=waiting", _LISTED, ["jobs/1/tasks?state=waiting"]),
    "graph": ("/jobs/1/graph", ".graph", ["jobs/1/summary", "jobs/1/graph"]),
    "timeline": ("/jobs/1/timeline", ".timeline", ["jobs/1/summary", "jobs/1/timeline"]),
    "a task": ("/jobs/1/tasks/500", ".command", ["jobs/1/tasks/500", "jobs/1/summary", "jobs/1/tasks/500/output"]),
    "history": ("/history", "table", ["history?latest=2000"]),
}
# The time from a change of address to the first frame that holds the element, by the page's own clock.
_VISIT = """async ([path, selector]) => {
    location.hash = "#/nowhere";
    while (!document.querySelector("main > .note")) await new Promise(requestAnimationFrame);
    const began = performance.now();
    location.hash = `#${path}`;
    while (!document.querySelector(selector)) {
        if (performance.now() > began + 10000) throw new Error(`${path} never showed ${selector}`);
        await new Promise(requestAnimationFrame);
    }
    return performance.now() - began;
}"""


def answer_times(api, page):
    """For each page, the worst of three: to answer its questions side by side, and to draw it."""

    def answer(paths):
        began = time.perf_counter()
        with ThreadPoolExecutor() as threads:
            assert set(threads.map(lambda path: api.request("GET", f"/api/{path}").status, paths)) == {200}
        return (time.perf_counter() - began) * 1000

    page.goto(api.url)
    times = {}
    for name, (path, selector, questions) in PAGES.items():
        page.evaluate("location.hash = '#/nowhere'")
        answered = max(answer(questions) for _ in range(3))
        times[name] = f"{answered:.0f} / {max(page.evaluate(_VISIT, [path, selector]) for _ in range(3)):.0f}"
    page.goto("about:blank")
    return times


def rates(api, page, top_up):
    """Tasks a second with no page open and with each of some, in turns."""

    def reading():
        job = api.get("jobs/1/summary")
        return time.perf_counter(), job["total"] - job["waiting"], job["waiting"]

    found = {name: [] for name in ("none", *WATCHED)}
    for turn in range(ROUNDS):
        for name in rotated(found, turn):
            page.goto("about:blank")
            top_up()
            if name in PAGES:
                page.goto(f"{api.url}#{PAGES[name][0]}")
                page.wait_for_selector(PAGES[name][1])
            time.sleep(0.7)
            began, before, _ = reading()
            time.sleep(WINDOW_SECONDS)
            ended, after, waiting = reading()
            assert waiting, "the job ran out of tasks"
            found[name].append((after - before) / (ended - began))
    return found


@contextlib.contextmanager
def held_mesh():
    """Its one node is drained, so that the whole job is queued before any of it runs."""
    with workplace(), agent() as node, chromium() as browser:
        shell(f"jobmesh up -S {node.url} --dashboard 0 2>/dev/null; jobmesh nodes drain a")
        yield Api(shell("jobmesh dashboard")), browser.new_page()


def while_it_runs(api, page, what, top_up=lambda: None):
    wait_until(lambda: time.sleep(0.1) or api.get("jobs/1/summary")["total"] == TASKS, 300)
    api.post("nodes/a/resume")
    wait_until(lambda: time.sleep(0.1) or api.get("jobs/1/summary")["succeeded"] > 2000)
    print_times(f"{what}, running", answer_times(api, page))
    found = rates(api, page, top_up)
    base = statistics.mean(found["none"])
    rows = [
        [name, spread(values, "/s", 0), f"{statistics.mean(values) / base - 1:+.1%}"] for name, values in found.items()
    ]
    print_table(
        f"{what}: throughput in {len(found['none'])} rounds", ["Open page", "Tasks", "Mean, against none"], rows
    )


def print_times(what, times):
    print_table(what, ["Page", "ms to answer / to draw"], times.items())


def commands():
    def pipeline():
        for number in range(1, TASKS + 1):
            step = number % 4
            yield f"step {step}", f"file-{number}", f"/bin/true {number}", [number - 1] * (step != 1)

    with held_mesh() as (api, page):
        submit("pipeline", pipeline())
        while_it_runs(api, page, f"{TASKS:,} commands, in chains of four")


def calls():
    """Only calls are quick enough for a million to finish here. One in 100,000 fails."""
    with held_mesh() as (api, page):
        with Cluster.connect("home") as cluster:

            def add(count):
                for number in range(count):
                    cluster.submit(divmod, 1, number % 100_000)

            def top_up():
                """With the node drained, or it would take them as fast as they come."""
                if (job := api.get("jobs/1/summary"))["waiting"] < TASKS // 2:
                    api.post("nodes/a/drain")
                    add(TASKS // 2)
                    wait_until(
                        lambda: time.sleep(0.1) or api.get("jobs/1/summary")["total"] == job["total"] + TASKS // 2
                    )
                    api.post("nodes/a/resume")
                    time.sleep(0.5)

            add(TASKS)
            while_it_runs(api, page, f"{TASKS:,} calls", top_up)
        print_times(f"{api.get('jobs/1/summary')['total']:,} calls, finished", answer_times(api, page))


def embedded():
    """What it costs a controller that has no journal to keep the dashboard's tables."""
    program = (
        "import jobmesh\nwith jobmesh.Cluster(slots=2, dashboard={}) as c: [c.submit(abs, n) for n in range(50000)]"
    )
    pairs = {
        "`run`, 10,000 commands": [
            f"seq 10000 | jobmesh run -j2 {option} /bin/true" for option in ("", "--dashboard 0")
        ],
        "`Cluster`, 50,000 calls": [f"{sys.executable} -c '{program.format(wanted)}'" for wanted in (False, True)],
    }
    with workplace():
        rows = []
        for name, lines in pairs.items():
            seconds = side_by_side({line: f"{line} 2>/dev/null" for line in lines})
            rows.append([name, *map(spread, seconds.values())])
    print_table("With a controller of its own, start-up included", ["", "Without", "With a dashboard"], rows)


def main():
    commands()
    calls()
    embedded()
