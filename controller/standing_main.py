"""The process that `jobmesh up` leaves running."""

import json
import os
import signal
import sys

from jobmesh.controller import home_lock
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.system.startup import import_twisted


def main() -> None:
    """Prints any warnings and then `ready`, or why not, and closes its stdout."""
    folder, options = sys.argv[1], json.loads(sys.argv[2])
    os.chdir("/")
    import_twisted()
    from twisted import logger

    from jobmesh.controller.standing import StandingController
    from jobmesh.protocols.net.reactors import private_reactor

    reactor = private_reactor()

    def stop() -> None:
        if not standing.controller.closing:
            standing.stop(lambda: os._exit(0))

    try:
        standing = StandingController(folder, options)
        log = open(os.path.join(folder, home_lock.LOG), "a", buffering=1, errors="replace")  # noqa: SIM115
        levels = logger.LogLevelFilterPredicate(logger.LogLevel.warn)
        levels.setLogLevelForNamespace("jobmesh", logger.LogLevel.info)
        observer = logger.FilteringLogObserver(logger.textFileLogObserver(log), [levels])
        logger.globalLogBeginner.beginLoggingTo([observer], redirectStandardIO=False)
        standing.start(reactor, stop)
    except (JobmeshError, OSError) as error:
        print(error, flush=True)
        os._exit(home_lock.ALREADY_RUNS if isinstance(error, home_lock.HomeInUse) else 1)
    print("ready", flush=True)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: reactor.callFromThread(stop))
    reactor.run(installSignalHandlers=False)
