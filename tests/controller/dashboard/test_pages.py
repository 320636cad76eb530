"""The dashboard in headless Chromium, against real controllers and agents."""

import re
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.daemons import ask, detach
from tests.support.dashboard import Api, chromium, submit, submit_array, until_exists, up
from tests.support.processes import jobmesh, needs, start_jobmesh, wait_until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>&amp;"
expect.set_options(timeout=45_000)


@pytest.fixture(scope="module")
def browser():
    needs("chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It may raise no error, ask no other site for anything, and be given no cookie."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(45_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.dismiss()))
    yield page
    faults += page.context.cookies()
    page.context.close()
    assert not faults


def row(page, table, text):
    return page.get_by_role("table", name=table, exact=True).get_by_role("row").filter(has_text=text)


def test_follows_a_running_job_to_its_end(page):
    page.goto(up().url)
    expect(page.get_by_text("Nothing runs or waits.")).to_be_visible()
    assert "token" not in page.url
    # The output has a character that is split between two writes.
    slow = f"printf 'caf\\303'; {until_exists('more')}; printf '\\251 au lait'; {until_exists('end')}"
    submit("roast", [("", "", "true", ()), ("", "brew", slow, ()), ("", "pour", "true", (2,))])
    expect(row(page, "Unfinished jobs", "roast")).to_contain_text("1 / 3")
    expect(row(page, "Nodes", "local")).to_contain_text(re.compile(r"1 × roast.*1 / 2.*s ago"))  # noqa: RUF001
    page.get_by_role("link", name="roast", exact=True).click()
    page.get_by_role("link", name="pour").click()
    expect(page.get_by_text("waiting for 1 earlier task")).to_be_visible()
    row(page, "Earlier tasks", "running").get_by_role("link").click()
    expect(page.get_by_label("Output")).to_have_text("caf")
    Path("more").touch()
    expect(page.get_by_label("Output")).to_have_text("café au lait")
    Path("end").touch()
    expect(row(page, "Attempts", "local")).to_contain_text("succeeded")
    page.reload()
    page.get_by_role("link", name="Overview").first.click()
    expect(row(page, "Finished jobs", "roast")).to_contain_text("3 / 3")
    page.get_by_role("link", name="History").click()
    expect(row(page, "History", "roast")).to_contain_text("MiB")


def test_asks_less_often_while_the_mesh_is_busy(page):
    def as_if_busy(route):
        response = route.fetch()
        route.fulfill(response=response, headers={**response.headers, "jobmesh-rate": "2000"})

    page.add_init_script("""const set = setTimeout; window.rests = [];
        window.setTimeout = (call, ms, ...rest) => (call.name === "ask" && rests.push(ms), set(call, ms, ...rest));""")
    page.goto(up().url)
    wait_until(lambda: page.evaluate("rests.at(-1)") == 1000)
    page.route("**/api/**", as_if_busy)
    wait_until(lambda: page.evaluate("rests.at(-1)") == 2500)
    page.unroute_all(behavior="wait")


def test_a_node_dies_and_its_task_moves(page, mesh):
    agents = {name: mesh.agent(name, slots=1) for name in ("east", "west")}
    api = up(",".join(agent.url for agent in agents.values()))
    job = detach(f"echo attempt $JOBMESH_ATTEMPT; {until_exists('end')} #", ":::", "x")
    page.goto(f"{api.url}#/jobs/{job}/tasks/1")
    expect(page.get_by_label("Output")).to_have_text("attempt 1")
    first = ask("show", job)["tasks"][0]["attempts"][0]["node"]
    (second,) = set(agents) - {first}
    agents[first].kill()
    expect(page.get_by_label("Output")).to_have_text("attempt 2")
    expect(row(page, "Attempts", first)).to_contain_text("lost")
    expect(row(page, "Attempts", second)).to_contain_text("running")
    page.get_by_role("link", name="Overview").first.click()
    expect(row(page, "Nodes", first)).to_contain_text("lost")
    expect(page.get_by_text("1 missing")).to_be_visible()
    row(page, "Unfinished jobs", "running").get_by_role("link").click()
    page.get_by_role("link", name="Timeline").click()
    expect(page.get_by_role("link", name=f"Task 1 was lost with {first}, and moved to {second}")).to_be_visible()
    expect(page.locator(".lane", has=page.locator(".absence"))).to_contain_text(first)
    assert api.find(job, state="moved") == api.find(job, node=first) == [1]


def test_opens_a_failed_task_and_retries_it(page):
    api = up()
    tasks = [("fetch", "a.csv", "true", ()), ("parse", "a.db", "cat a.schema", (1,)), ("plot", "a.png", "true", (2,))]
    submit("report", tasks)
    page.goto(api.url)
    expect(row(page, "Finished jobs", "report")).to_contain_text("task 2 on local: exit status 1")
    row(page, "Finished jobs", "report").get_by_role("link", name="1", exact=True).click()
    expect(page.get_by_role("table", name="Tasks").get_by_role("link")).to_have_text(["a.db"])
    page.get_by_role("link", name="Graph").click()
    expect(page.locator(".graph .edge")).to_have_count(2)
    for box in ("a.csv: succeeded", "a.db: failed", "a.png: skipped"):
        expect(page.get_by_role("link", name=box)).to_be_visible()
    colours = page.locator(".frame").evaluate_all("boxes => boxes.map(box => getComputedStyle(box).stroke)")
    assert len(set(colours)) == 3
    page.get_by_role("link", name="a.db: failed").click()
    expect(page.locator(".output .stderr")).to_contain_text("a.schema: No such file")
    Path("a.schema").write_text("mended")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_label("Output")).to_have_text("mended")
    assert jobmesh("wait", "1").returncode == 0


def test_cancels_and_drains_by_keyboard(page):
    api = up()
    submit_array("endless", 500, "sleep 600")
    page.goto(api.url)

    def press(name):
        target = page.locator("a, button").filter(has_text=re.compile(f"^\\s*{name}\\s*$")).first
        expect(target).to_be_visible()
        for _ in range(150):
            if target.evaluate("element => element === document.activeElement"):
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {name}")

    expect(row(page, "Nodes", "local")).to_contain_text("2 / 2")
    press("Drain")
    expect(row(page, "Nodes", "local")).to_contain_text("draining")
    page.keyboard.press("Enter")  # The focus has outlived the update, on what is now Resume.
    expect(row(page, "Nodes", "local").locator(".state")).to_have_text("up")
    press("endless")
    numbers = page.locator("td.id")
    press("Next page")
    expect(numbers.first).to_have_text("51")
    page.keyboard.press("/")
    page.keyboard.type("no such command")
    expect(page.get_by_text("No task matches.")).to_be_visible()
    press("Cancel job")
    expect(page.get_by_role("link", name="500 cancelled")).to_be_visible()
    assert ask("jobs")[0]["state"] == "cancelled"


def test_markup_and_binary_output_stay_text_in_a_narrow_dark_window(page):
    api = up()
    Path("bytes").write_bytes(bytes(range(256)))
    line = f"cat bytes; echo; echo '{MARKUP}' >&2; printf '\\033[31mred\\033[0m\\r\\n10%%\\r100%%'; exit 1"
    job = submit(MARKUP + "x" * 200, [(MARKUP, "", "true", ()), (MARKUP, MARKUP, line, (1,))])
    jobmesh("wait", str(job), status=1)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(api.url)
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    places = {
        "": "[aria-label='Finished jobs']",
        "history": "[aria-label=History]",
        "jobs/1": "[aria-label=Tasks]",
        "jobs/1/graph": ".graph",
        "jobs/1/timeline": "main:has(.timeline)",
        "jobs/1/tasks/2": ".output .stderr",
    }
    for path, place in places.items():
        page.evaluate("path => location.hash = `#/${path}`", path)
        expect(page.locator(place)).to_contain_text(MARKUP)
        assert not page.locator("main img, main b:text-is('bold')").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    # Where stderr falls among the pieces of stdout depends on when the two pipes were read.
    output = "".join(page.locator(".output .stdout").all_text_contents())
    assert "␀␁" in output
    assert "xyz{|}~\x7f\ufffd" in output
    assert "red\n100%" in output


def test_a_large_graph_is_folded_and_a_long_timeline_is_sampled(page):
    api = up()
    pairs = ([("split", "", "true", ()), ("count", "", "true", (n,))] for n in range(1, 1200, 2))
    job = submit("words", [task for pair in pairs for task in pair])
    jobmesh("wait", str(job))
    page.goto(f"{api.url}#/jobs/{job}/timeline")
    expect(page.get_by_text("One task in 2 is drawn")).to_be_visible()
    for _ in range(4):
        page.get_by_role("button", name="Later half").click()
    expect(page.get_by_text("is drawn")).to_be_hidden()
    page.get_by_role("link", name="Graph").click()
    expect(page.locator(".graph .edge")).to_have_count(1)
    page.get_by_role("link", name="count: 600 / 600").click()
    expect(page.locator("td.id").nth(49)).to_have_text("100")


def test_says_when_the_controller_is_silent_gone_or_new(page, mesh):
    controller = mesh.controller("--dashboard", "0")
    api = Api(jobmesh("dashboard").stdout)
    page.goto(api.url)
    expect(page.get_by_text("The mesh has no nodes.")).to_be_visible()
    controller.signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text("Lost the controller")
    controller.signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_be_hidden()
    controller.kill()
    expect(page.get_by_role("alert")).to_contain_text("Lost the controller")
    mesh.controller("--dashboard", str(api.port))
    expect(page.get_by_role("alert")).to_contain_text("jobmesh dashboard")
    page.goto(jobmesh("dashboard").stdout.strip())
    expect(page.get_by_text("The mesh has no nodes.")).to_be_visible()
    assert api.token not in controller.log


def test_cancels_a_task_of_a_foreground_run(page):
    with start_jobmesh("run", "--dashboard", "0", "echo begun {}; sleep 600", ":::", "one") as run:
        try:
            page.goto(run.stderr.readline().split()[-1] + "#/jobs/1/tasks/1")
            expect(page.get_by_label("Output")).to_have_text("begun one")
            page.get_by_role("button", name="Cancel task").click()
            assert run.wait(60) == 1
        finally:
            run.terminate()
    expect(page.get_by_role("alert")).to_contain_text("It ends with the program that started it")
