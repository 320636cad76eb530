"""Reaching a dashboard as a script and as a browser, and giving it jobs to show."""

import contextlib
import http.client
import json
import shutil
from urllib.parse import parse_qs, urlencode, urlsplit

from jobmesh.controller.client import embed
from jobmesh.frontend import caller
from jobmesh.protocols.messages.tasks import Command, JobSpec
from tests.support.processes import jobmesh

QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Api:
    def __init__(self, url):
        self.url = url.strip()
        parts = urlsplit(self.url)
        self.port, self.token = parts.port, parse_qs(parts.query)["token"][0]

    def request(self, method, path, headers=None, body=None):
        """Returns the response, with its body as `data`. It sends the token unless given other headers."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(
                method, path, body, {"Authorization": f"Bearer {self.token}"} if headers is None else headers
            )
            response = connection.getresponse()
            response.data = response.read()
        return response

    def get(self, path, status=200, method="GET", **options):
        response = self.request(method, f"/api/{path}?{urlencode(options)}")
        assert response.status == status, response.data
        return json.loads(response.data)

    def post(self, path, status=200):
        return self.get(path, status, "POST")

    def find(self, job, **options):
        """The numbers of all the tasks that match, page by page."""
        numbers, first = [], 0
        while first is not None:
            page = self.get(f"jobs/{job}/tasks", first=first, **options)
            numbers, first = numbers + [task["task"] for task in page["tasks"]], page["next"]
        return numbers


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_CHROMIUM)
        with contextlib.closing(browser):
            yield browser


def submit(name, tasks, client=None, **spec):
    """Each task is a rule, a title, a shell line and the tasks that it comes after. They are numbered from 1."""
    with contextlib.nullcontext(client) if client else embed.connect("home") as client:
        job, base, profiles = client.open(JobSpec(name=name, **spec), follow=False), caller.profile(), {}
        for number, (rule, title, line, after) in enumerate(tasks, 1):
            if rule not in profiles:
                profiles[rule] = job.define(base._replace(label=rule))
            job.add(number, profiles[rule], Command(line.encode(), title=title).pack(), after=after)
        job.seal()
        return job.wait_until_stored()


def submit_array(name, count, line, **spec):
    with embed.connect("home") as client:
        job = client.open(JobSpec(name=name, **spec), follow=False)
        job.add_array([(1, count + 1, 1)], job.define(caller.profile()), Command(line.encode()).pack())
        job.seal()
        return job.wait_until_stored()


def up(nodes="2/:"):
    jobmesh("up", "-S", nodes, "--dashboard", "0")
    return Api(jobmesh("dashboard").stdout)


def until_exists(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"
