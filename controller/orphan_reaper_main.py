"""The orphan reaper's process: a controller that only dismisses nodes. `nodes/orphan_reaper.py` starts it."""

import json
import os
import sys
from functools import partial

from jobmesh.controller.settings import Settings, parse_node
from jobmesh.protocols.system.startup import import_twisted


def main() -> None:
    """Exits with 0 if every node has confirmed."""
    (identity, ssh, seconds), *spellings = map(json.loads, sys.stdin.readlines())
    import_twisted()
    from jobmesh.controller.daemon import Controller
    from jobmesh.protocols.net.reactors import private_reactor

    reactor, specs = private_reactor(), [parse_node(spelling) for spelling in dict.fromkeys(spellings)]
    controller = Controller(reactor, Settings(specs, ssh=ssh, open_ended=True, identity=identity))
    for spec in specs:
        controller.nodes.add(spec).start()
        controller.nodes.remove(spec.spelling, let_finish=True)  # which goes on dialling until the node has been told
    give_up_at = reactor.seconds() + seconds

    def leave_when_done() -> None:
        # Where nothing listens, the agent has most likely died, and its tasks with it.
        untold = controller.nodes.removed
        if not all(connector.nothing_listens for connector in untold) and reactor.seconds() < give_up_at:
            reactor.callLater(0.1, leave_when_done)
        else:
            controller.close(partial(os._exit, 1 if untold else 0))

    leave_when_done()
    reactor.run(installSignalHandlers=False)
