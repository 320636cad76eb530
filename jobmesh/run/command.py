"""Reads the options, feeds the values to a job, and prints what comes back."""

import argparse
import os
import threading
from collections.abc import Iterable, Iterator, Sequence

from jobmesh import caller
from jobmesh.cli import USAGE_STATUS, say
from jobmesh.cli.grouping import Grouper
from jobmesh.cli.interrupts import Interrupts
from jobmesh.cli.options import (
    Parser,
    add_controller_option,
    add_node_options,
    checked,
    is_standing,
    open_client,
    whole_number,
)
from jobmesh.cli.progress import Progress
from jobmesh.cli.streams import write_all
from jobmesh.controller.client import Client, JobHandle
from jobmesh.controller.embed import count_slots
from jobmesh.protocols import orders as o
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import Output
from jobmesh.protocols.quantities import parse_duration
from jobmesh.protocols.tasks import CANCELLED, Command, JobSpec, Result
from jobmesh.run.template import Template

MAX_LINE_BYTES = 16 * 2**20
MOST_UNFINISHED = 20_000
MOST_FAILURES_COUNTED = 101


def _parser() -> Parser:
    parser = Parser("run", "Runs a command once per value.", "jobmesh run gzip -k ::: *.log")
    parser.add_argument("-j", "--jobs", default="", metavar="N", help="tasks at once on each node")
    parser.add_argument("-k", "--keep-order", action="store_true", help="print output in the order of the input")
    parser.add_argument("--workdir", metavar="DIR", help="where tasks start; ~ is the node's home")
    parser.add_argument("--timeout", type=checked(parse_duration), metavar="DURATION")
    parser.add_argument("--retries", type=whole_number, default=1, metavar="N", help="tries in all; 0 for no limit")
    parser.add_argument("--no-requeue", action="store_true", help="never start a task again after a lost node")
    parser.add_argument("--bar", "--eta", action="store_true", help="show progress on stderr")
    parser.add_argument("--detach", action="store_true", help="hand the job to the standing controller; print its id")
    add_node_options(parser)
    add_controller_option(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND ::: VALUES")
    return parser


def _stdin_values() -> Iterator[bytes]:
    with open(0, "rb", closefd=False) as stdin:
        while line := stdin.readline(MAX_LINE_BYTES + 1):
            if len(line) > MAX_LINE_BYTES:
                raise JobmeshError("a line of the input is longer than the limit of 16 MiB")
            if b"\0" in line:
                raise JobmeshError("the input holds a NUL byte, which no argument can")
            if value := line.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\n").removesuffix(b"\r"):
                yield value


class Run:
    def __init__(self, client: Client, job: JobHandle, options: argparse.Namespace) -> None:
        self._client, self._job, self._options = client, job, options
        self._room = threading.Semaphore(MOST_UNFINISHED)
        self._grouper = Grouper()
        self._progress = Progress() if options.bar else None
        self._waiting: dict[int, Result] = {}
        self._next = 1
        self._added = 0
        self._input_error = ""

    def feed(self, profile: int, lines: Iterable[bytes]) -> None:
        try:
            for line in lines:
                if not self._options.detach:
                    self._room.acquire()
                self._added += 1
                self._job.add(self._added, profile, Command(line).pack())
        except (JobmeshError, OSError) as error:
            self._input_error = str(error)
        self._job.seal()

    def detach(self) -> int:
        id = self._job.wait_until_stored()
        why = self._client.ask("notices", job=id)
        print(id)
        for text in filter(None, [*why, self._input_error]):
            say(text)
        return USAGE_STATUS if self._input_error else 0

    def watch(self) -> int:
        interrupts = Interrupts(self._job)
        try:
            finished = self._print_events()
        except (JobmeshError, BrokenPipeError) as error:
            if isinstance(error, JobmeshError):
                say(str(error))
            interrupts.stop(USAGE_STATUS if isinstance(error, JobmeshError) else 141)
            if self._job.id and not self._client.failure:
                next(event for event in self._client.events() if isinstance(event, o.Finished))
            return interrupts.status
        for text in filter(None, [self._input_error, "" if interrupts.status else finished.reason]):
            say(text)
        if self._input_error:
            return USAGE_STATUS
        return interrupts.status or min(finished.failed + finished.cancelled, MOST_FAILURES_COUNTED)

    def _print_events(self) -> o.Finished:
        progress = self._progress
        while True:
            for event in self._client.next_events(progress.interval if progress else None):
                if isinstance(event, o.Ended):
                    self._ended(event.results)
                elif isinstance(event, Output):
                    self._grouper.add(event)
                elif isinstance(event, o.Restarted):
                    self._grouper.void(event.task)
                elif isinstance(event, o.Notice):
                    self._say(event.text)
                elif isinstance(event, o.Refused):
                    raise JobmeshError(event.reason)
                elif isinstance(event, o.Finished):
                    if progress:
                        progress.finish()
                    return event
            if progress:
                progress.total = self._added
                progress.update()

    def _ended(self, results: Sequence[Result]) -> None:
        self._room.release(len(results))
        if self._progress:
            self._progress.total = self._added
            self._progress.done += len(results)
            self._progress.failed += sum(not result.succeeded for result in results)
        for result in results:
            if not self._options.keep_order:
                self._print(result)
                continue
            self._waiting[result.task] = result
            if result.task != self._next:
                self._grouper.shelve(result.task)
            while self._next in self._waiting:
                self._print(self._waiting.pop(self._next))
                self._next += 1

    def _print(self, result: Result) -> None:
        if self._grouper.has(result.task):
            if self._progress:
                self._progress.clear()
            for stream, data in self._grouper.take(result.task):
                write_all(stream, data)
        if result.reason and result.outcome != CANCELLED:
            self._say(f"task {result.task}{' on ' * bool(result.node)}{result.node}: {result.reason}")

    def _say(self, text: str) -> None:
        if self._progress:
            self._progress.clear()
        say(text)


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    words = [os.fsencode(word) for word in options.words]
    at = words.index(b":::") if b":::" in words else len(words)
    template = Template(words[:at])
    lines = map(template.fill, words[at + 1 :] if at < len(words) else _stdin_values())
    profile = caller.profile()._replace(
        timeout=options.timeout or None,
        retries=options.retries - 1,
        requeue=not options.no_requeue,
        login_cwd=not options.workdir,
    )
    if options.workdir:
        profile = profile._replace(cwd=caller.node_directory(options.workdir))
    per_node = count_slots(options.jobs, os.cpu_count() or 1) if options.jobs and is_standing(options) else 0
    spec = JobSpec(name=os.fsdecode(b" ".join(words[:at]))[:200], origin="run", limit_per_node=per_node)
    with open_client(options, slots=options.jobs) as client:
        job = client.open(spec, follow=not options.detach)
        run = Run(client, job, options)
        if options.detach:
            run.feed(job.define(profile), lines)
            return run.detach()
        threading.Thread(target=run.feed, args=[job.define(profile), lines], daemon=True).start()
        return run.watch()
