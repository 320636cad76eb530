"""The dashboard's JSON interface, metrics and guards, and the commands that share its views."""

import base64
import csv
import io
import json
import os
import pty
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jobmesh import Cluster
from jobmesh.controller.api.handlers import search
from jobmesh.controller.client import embed
from jobmesh.controller.dashboard.api import ROUTES
from jobmesh.controller.storage import temporary_store
from jobmesh.controller.storage.feed_files import TAIL_BYTES
from jobmesh.protocols.messages import requests
from tests.support.daemons import ask, detach
from tests.support.dashboard import Api, submit, submit_array, until_exists, up
from tests.support.docs import examples
from tests.support.processes import ROOT, free_port, jobmesh, needs, start_jobmesh, wait_until


def stream(output, name):
    return b"".join(base64.b64decode(piece["base64"]) for piece in output["pieces"] if piece["stream"] == name)


def test_every_route_but_the_assets_needs_the_token(home):
    api = up()
    job = detach(until_exists("end") + " #", ":::", "x")
    routes = [(route.method, route.path.format(job=job, task=1, node="local")) for route in ROUTES]
    wrong = [{}, {"Authorization": "Bearer"}, {"Authorization": f"Bearer {api.token[:-1]}\xe9"}]
    wrong += [{"Authorization": f"Basic {api.token}"}, {"Cookie": f"token={api.token}"}]
    for method, path in [*routes, ("GET", "/metrics"), ("GET", "/nowhere"), ("OPTIONS", "/api/jobs"), ("POST", "/")]:
        for headers in wrong:
            response = api.request(method, f"{path}?token={api.token}", headers, f"token={api.token}")
            assert response.status == 401, (method, path, headers)
            assert not [name for name, _ in response.getheaders() if re.match("Access-Control|Set-Cookie", name, re.I)]
    for method, path in routes:
        assert api.request("GET", path).status == (200 if method == "GET" else 405), path
    assert (ask("jobs")[0]["ended"], ask("nodes")[0]["state"]) == (None, "up")
    for path in (f"/?token={api.token}", "/static/app.js", "/static/vendor/LICENSES.txt"):
        assert api.request("GET", path, {}).status == 200
    assert api.request("GET", "/static/../site.py").status == 404
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", api.port))
    assert [path.name for path in home.glob("*.*") if path.is_file() and api.token.encode() in path.read_bytes()] == [
        "dashboard.token"
    ]
    assert (home / "dashboard.token").stat().st_mode & 0o077 == 0


def test_the_interface_answers_as_the_commands_do_and_shows_no_environment(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    api = up()
    Path("bytes").write_bytes(data := bytes(range(256)) + "é".encode()[:1])
    job = submit("odd \udcff name", [("r\udcfe", "", "cat bytes; cat bytes >&2; exit 3", ())])
    jobmesh("wait", str(job), status=3)
    assert api.get("jobs") == ask("jobs")
    assert api.get(f"jobs/{job}") == ask("show", job)
    assert api.get("history") == ask("history")
    assert [node.keys() for node in api.get("nodes")] == [node.keys() for node in ask("nodes")]
    output = api.get(f"jobs/{job}/tasks/1/output")
    assert stream(output, "stdout") == stream(output, "stderr") == data
    assert output["pieces"][0]["text"] == data.decode(errors="replace")
    assert api.get(f"jobs/{job}/tasks/1/output", after=output["cursor"])["pieces"] == []
    assert json.loads(api.request("GET", f"/api/jobs/{job}/tasks?rule=r%FE").data)["tasks"][0]["task"] == 1
    for route in ROUTES:
        assert b"hunter2" not in api.request(route.method, route.path.format(job=job, task=1, node="local")).data

    for path, options, status, message in [
        ("jobs/99", {}, 404, "there is no job 99"),
        ("jobs/1/tasks/7/output", {}, 404, "job 1 has no task 7"),
        ("jobs/one", {}, 400, "job must be a whole number"),
        ("jobs/" + "9" * 30, {}, 400, "job must be a whole number"),
        ("jobs/1/tasks", {"state": "happy"}, 400, "choose from running"),
        ("jobs/1/tasks", {"limit": 0}, 400, "from 1 to 1000"),
        ("jobs/1", {"limit": 10**9}, 400, "at most"),
        ("jobs/1/graph", {"fold": "perhaps"}, 400, "true or false"),
        ("jobs", {"colour": "red"}, 400, "no option 'colour'"),
    ]:
        assert message in api.get(path, status, **options)["error"]
    assert "there is no node a/b" in api.post("nodes/a%2Fb/drain", 404)["error"]


def test_long_output_is_cut_to_its_end():
    api = up()
    jobmesh("wait", job := detach("seq", ":::", "300000"))
    output, whole = api.get(f"jobs/{job}/tasks/1/output"), jobmesh("logs", job, text=False).stdout
    assert stream(output, "stdout") == whole[-TAIL_BYTES:]
    assert output["pieces"][0]["offset"] == len(whole) - TAIL_BYTES


def test_filters_and_totals_agree_with_the_tasks_through_a_retry_and_a_restart():
    api, chance = up(), random.Random(9)
    lines = ["true", "true", "true Needle", "test -e mended", "false"]
    tasks = [
        (chance.choice("abc"), "", chance.choice(lines), chance.sample(range(1, n), n > 1 and chance.random() < 0.3))
        for n in range(1, 121)
    ]
    job = submit("mixed", [*tasks, ("c", "", until_exists("end"), ()), ("c", "", "true", (121,))])

    def check(unfinished):
        wait_until(lambda: (view := api.get(f"jobs/{job}/summary"))["running"] == view["waiting"] == unfinished)
        every = ask("show", job)["tasks"]
        for state in ("running", "waiting", "succeeded", "failed", "skipped", "cancelled"):
            assert api.find(job, state=state, limit=7) == [t["task"] for t in every if t["state"] == state], state
        chosen = [t["task"] for t in every if (t["label"], t["state"]) == ("b", "succeeded") and "Nee" in t["command"]]
        assert chosen == api.find(job, state="succeeded", rule="b", text="E nEEd", node="local", limit=2) != []
        graph = api.get(f"jobs/{job}/graph")
        assert {tuple(edge) for edge in graph["edges"]} == {
            (every[earlier - 1]["label"], task["label"]) for task in every for earlier in task["after"]
        }
        for rule in graph["rules"]:
            states = [task["state"] for task in every if task["label"] == rule["rule"]]
            counts = {**rule, "failed": rule["failed"] - rule["skipped"]}
            for state in ("running", "waiting", "succeeded", "failed", "skipped", "cancelled"):
                assert counts[state] == states.count(state), (rule, state)
        for usage in ask("history"):
            runs = [a for t in every if t["label"] == usage["rule"] for a in t["attempts"] if (a["code"] or 0) >= 0]
            runs = [run for run in runs if run["seconds"] is not None]
            assert usage["total_seconds"] == pytest.approx(sum(run["seconds"] for run in runs))
            assert (usage["runs"], usage["peak_memory"]) == (len(runs), max(run["peak_memory"] for run in runs))

    check(1)
    Path("mended").touch()
    assert api.post(f"jobs/{job}/retry") > 0
    check(1)
    jobmesh("down")
    api = up()
    check(1)
    assert api.post(f"jobs/{job}/cancel") is True
    check(0)


def test_a_million_tasks_that_never_had_their_turn():
    api = up()
    job = submit_array("sweep", 10**6, "true", held=True)
    page = api.get(f"jobs/{job}/tasks", state="waiting", first=999_998)
    assert [(task["task"], task["why"]) for task in page["tasks"]] == [
        (n, "the job is held") for n in range(999_998, 10**6 + 1)
    ]
    api.post(f"jobs/{job}/tasks/3/cancel")
    assert [task["task"] for task in api.get(f"jobs/{job}/tasks", state="waiting", limit=3)["tasks"]] == [1, 2, 4]
    api.post(f"jobs/{job}/cancel")
    page = api.get(f"jobs/{job}/tasks", state="cancelled", limit=4)
    assert [(task["task"], task["state"]) for task in page["tasks"]] == [(n, "cancelled") for n in (1, 2, 3, 4)]
    assert api.get(f"jobs/{job}/graph")["rules"][0]["cancelled"] == 10**6


def test_metrics_and_time_left():
    api = up()
    job = submit("mix", [("", "", line, ()) for line in ["sleep 0.2", "sleep 0.2; false", *[until_exists("end")] * 8]])
    wait_until(lambda: (view := api.get(f"jobs/{job}/summary"))["running"] == 2 and view["waiting"] == 6)
    mean = ask("history")[0]["longest_seconds"]
    assert 0.6 <= ask("jobs")[0]["seconds_left"] <= 4 * mean + 0.1
    families = list(text_string_to_metric_families(api.request("GET", "/metrics").data.decode()))
    samples = {(sample.name, *sample.labels.values()): sample.value for f in families for sample in f.samples}
    expected = {
        ("jobmesh_nodes", "up"): 1,
        ("jobmesh_node_busy_slots", "local"): 2,
        ("jobmesh_jobs", "running"): 1,
        ("jobmesh_tasks", "waiting"): 6,
        ("jobmesh_tasks_ended_total", "succeeded"): 1,
        ("jobmesh_tasks_ended_total", "failed"): 1,
    }
    assert {key: samples[key] for key in expected} == expected
    manual = (ROOT / "docs/dashboard.md").read_text()
    assert all(name.startswith("jobmesh_") and f"`{name}`" in manual for name, *_ in samples)
    assert all(f"`{route.method} {route.path}`" in manual for route in ROUTES)
    wait_until(lambda: any(failed for _, _, failed in api.get("overview")["throughput"]))
    submit_array("quick", 10**6, "true")
    Path("end").touch()
    wait_until(lambda: int(api.request("GET", "/api/info").getheader("Jobmesh-Rate")) > 10)


def test_the_csv_keeps_names_and_commands_as_text():
    jobmesh("up")
    names = ["=1+1", " @SUM(A1)", "-2", '+a,"b"', "\t=x\r\ny", "naïve \udcff"]
    jobmesh("wait", *[str(submit(name, [("=rule", "=title", "true", ())])) for name in names])

    def rows(*options):
        done = jobmesh("history", "--csv", *options, text=False, env={**os.environ, "LC_ALL": "C"})
        return list(csv.DictReader(io.StringIO(done.stdout.decode(), newline="")))

    expected = ["'=1+1", "' @SUM(A1)", "'-2", '\'+a,"b"', "\\t=x\\r\\ny", "naïve \\udcff"]
    assert [(row["name"], row["rule"], row["runs"]) for row in rows()] == [(n, "'=rule", "1") for n in expected[::-1]]
    assert [(row["name"], row["command"]) for row in rows("--attempts")] == [(name, "'=title") for name in expected]
    assert [row["job"] for row in rows("--attempts", "sum")] == [row["last_job"] for row in rows("sum")] == ["2"]
    assert "\\t=x\\r\\ny" in jobmesh("history").stdout


@pytest.mark.parametrize("terminal", [True, False])
def test_watch_follows_the_jobs_until_interrupted(terminal):
    jobmesh("up")
    submit("[red]night\x1b]0;", [("", "", "true", ()), ("", "", until_exists("end"), ())])
    reader, writer = pty.openpty() if terminal else os.pipe()
    os.set_blocking(reader, False)
    seen = bytearray()

    def shown(text):
        try:
            seen.extend(os.read(reader, 2**16))
        except BlockingIOError:
            pass
        return re.search(text, seen)

    with start_jobmesh("jobs", "--watch", stdout=writer, env={**os.environ, "TERM": "xterm"}) as watch:
        try:
            wait_until(lambda: shown(rb"\[red\]night\\x1b\]0; +running +#+\.+ 1/2"))
            Path("end").touch()
            wait_until(lambda: shown(rb"succeeded +#+ 2/2"))
        finally:
            watch.send_signal(signal.SIGINT)
        assert (watch.wait(30), watch.stderr.read()) == (130, "")
    assert bool(shown(rb"\x1b\[\?25h")) == terminal  # The cursor is given back.
    os.close(reader)
    os.close(writer)


def test_a_port_that_cannot_be_had_is_one_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for command in (["up", "--dashboard", port], ["run", "--dashboard", port, "touch", ":::", "ran"]):
            assert "port 0 picks a free one" in jobmesh(*command, status=255).stderr
    assert not Path("ran").exists()
    assert "no valid port" in jobmesh("up", "--dashboard", "70000", status=255).stderr
    assert "jobmesh up" in jobmesh("dashboard", status=255).stderr
    jobmesh("up")
    address = jobmesh("dashboard").stdout
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{32}\n", address)
    assert address in jobmesh("run", "--detach", "--dashboard", "0", "true", ":::", "x").stderr
    assert Api(address).get("info")["standing"]


def test_a_cluster_serves_one_until_it_is_shut_down(monkeypatch):
    monkeypatch.setattr(temporary_store, "KEPT_OUTPUT_BYTES", 8 * TAIL_BYTES * 20)
    monkeypatch.setattr(search, "SLICE_SECONDS", 0)
    with Cluster(slots=2, dashboard=True) as cluster:
        api = Api(cluster.dashboard_url)
        cluster.spawn("echo the cause >&2; false").result()
        results = [cluster.spawn(f"head -c 100000 /dev/zero; echo {n}") for n in range(2, 202)]
        assert all(len(process.result().stdout) > 100_000 for process in results)
        assert list(cluster.map(divmod, [7], [2])) == [(3, 1)]
        kept = {task: api.get(f"jobs/1/tasks/{task}/output") for task in (1, 2, 201)}
        assert stream(kept[1], "stderr") == b"the cause\n"
        assert kept[2]["pieces"] == []
        assert stream(kept[201], "stdout") == b"201\n".rjust(TAIL_BYTES, b"\0")
        assert api.find(1, text="echo 20") == [20, 200, 201]
        assert api.find(1, text="divmod") == [202]
        assert cluster.submit(int, "one").exception()
        (call,) = api.find(1, state="failed", rule="int")
        assert "ValueError" in api.get(f"jobs/1/tasks/{call}")["why"]
        assert "only a standing controller" in api.post("jobs/1/retry", 400)["error"]

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", api.port))

    wait_until(refuses)


def test_a_graph_is_read_in_slices_and_failures_escape_the_sample(monkeypatch):
    monkeypatch.setattr("jobmesh.controller.api.handlers.graph.SLICE_SECONDS", 0)
    monkeypatch.setattr("jobmesh.controller.api.handlers.timeline.MOST_ATTEMPTS", 20)
    tasks = [(f"rule {n // 100}", "", "true", [n - 100] * (n > 100)) for n in range(1, 300)]
    with embed.embed(embed.Settings(embed.parse_nodes(":"), dashboard=0)) as client:
        api = Api(client.ask(requests.OpenDashboard()))
        job = submit("chain", [*tasks[:-2], ("rule 2", "", "false", ()), tasks[-1]], client)
        assert not api.get(f"jobs/{job}/graph")["complete"]
        graph = wait_until(lambda: (view := api.get(f"jobs/{job}/graph"))["complete"] and view)
        assert graph["edges"] == [["rule 0", "rule 1"], ["rule 1", "rule 2"]]
        wait_until(lambda: api.get(f"jobs/{job}/summary")["ended"])
        timeline = api.get(f"jobs/{job}/timeline")
        assert [attempt["task"] for attempt in timeline["attempts"]] == [*range(1, 298, timeline["stride"]), 298]
        assert len(api.get(f"jobs/{job}/timeline", first=10, last=19)["attempts"]) == 10


def test_the_manuals_examples_run_and_leave_the_global_reactor_alone():
    needs("curl")
    (program,) = examples("docs/dashboard.md", "python")
    check = "\nimport sys; assert 'twisted.internet.reactor' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", program + check], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("http://127.0.0.1:")
    script = "\n".join(examples("docs/dashboard.md", "sh"))
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert '"state":"failed"' in done.stdout
    assert len(Path("attempts.csv").read_text().splitlines()) == 4


def test_prometheus_scrapes_as_the_manual_says(home):
    needs("prometheus")
    api, port = up(), free_port()
    (text,) = examples("docs/dashboard.md", "yaml")
    text = text.replace("7812", str(api.port)).replace("/path/to/JOBMESH_HOME", str(home))
    Path("prometheus.yml").write_text("global: {scrape_interval: 200ms}\n" + text)
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]

    def slots():
        try:
            answer = Api(f"http://127.0.0.1:{port}/?token=none").request(
                "GET", "/api/v1/query?query=jobmesh_node_slots"
            )
        except ConnectionError:
            return None
        return answer.status == 200 and json.loads(answer.data)["data"]["result"]

    with subprocess.Popen(["prometheus", *options]) as prometheus:
        try:
            (series,) = wait_until(lambda: time.sleep(0.2) or slots(), 60)
        finally:
            prometheus.kill()
    assert (series["metric"]["node"], series["value"][1]) == ("local", "2")


def test_make_names_tasks_by_target_and_rule():
    Path("mario.ini").write_text(
        f"[all]\nall: a.up\n    {until_exists('end')}; touch all\n\n[up]\n(.*)\\.up:\n    touch ${{TARGET}}\n"
    )
    with start_jobmesh("make", "--dashboard", "0", "all") as make:
        try:
            api = Api(next(line for line in make.stderr if "dashboard" in line).split()[-1])
            wait_until(lambda: api.request("GET", "/api/jobs/1/tasks/2").status == 200)
            graph = api.get("jobs/1/graph")
        finally:
            Path("end").touch()
    assert [(task["command"], task["label"]) for task in graph["tasks"]] == [("a.up", r"(.*)\.up"), ("all", "all")]
    assert (graph["edges"], make.returncode) == ([[1, 2]], 0)
