"""The process that `jobmesh up` leaves running."""

import json
import os
import signal
import sys
from functools import partial

from jobmesh.controller import home_lock
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.system.startup import import_twisted

LOG_SECONDS = 5.0  # that an exit waits for the log to be written


def main() -> None:
    """Prints any warnings and then `ready`, or why not, and closes its stdout."""
    folder, options = sys.argv[1], json.loads(sys.argv[2])
    os.chdir("/")
    import_twisted()
    from twisted.logger import (
        FilteringLogObserver,
        ILogObserver,
        LogEvent,
        LogLevel,
        LogLevelFilterPredicate,
        globalLogBeginner,
        textFileLogObserver,
    )
    from zope.interface import provider

    from jobmesh.controller.standing import StandingController
    from jobmesh.controller.work_thread import WorkThread
    from jobmesh.protocols.net.reactors import private_reactor

    reactor = private_reactor()
    log_thread = WorkThread("log", reactor.callFromThread)

    def leave(status: int) -> None:
        log_thread.close()
        log_thread.join(LOG_SECONDS)
        os._exit(status)

    def stop() -> None:
        if not standing.controller.closing:
            standing.stop(lambda: leave(0))

    @provider(ILogObserver)
    def write_later(event: LogEvent) -> None:
        # A log that cannot be written must not stop the controller.
        log_thread.run(partial(observer, event), lambda _: None, failed=lambda _: None)

    try:
        standing = StandingController(folder, options)
        log = open(os.path.join(folder, home_lock.LOG), "a", buffering=1, errors="replace")  # noqa: SIM115
        levels = LogLevelFilterPredicate(LogLevel.warn)
        levels.setLogLevelForNamespace("jobmesh", LogLevel.info)
        observer = FilteringLogObserver(textFileLogObserver(log), [levels])
        globalLogBeginner.beginLoggingTo([write_later], redirectStandardIO=False)
        standing.start(reactor, stop, leave)
    except (JobmeshError, OSError) as error:
        print(error, flush=True)
        os._exit(home_lock.ALREADY_RUNS if isinstance(error, home_lock.HomeInUse) else 1)
    print("ready", flush=True)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: reactor.callFromThread(stop))
    reactor.run(installSignalHandlers=False)
