"""Gives a front end its client: to a controller of its own, or to a standing one.

Importing this is cheap. Twisted is loaded only after the local agent has been started, so that the two
processes load it side by side.
"""

import os
from collections.abc import Sequence
from functools import partial

from jobmesh.controller.client.client import Client
from jobmesh.controller.nodes.local_agent import start_child
from jobmesh.controller.settings import NodeSpec, Settings, count_slots, parse_nodes
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import CONTROLLER_PORT, home, parse_address
from jobmesh.protocols.system.startup import import_twisted

__all__ = ["NodeSpec", "Settings", "count_slots", "parse_nodes"]  # re-exported: front ends may not import settings


def embed(settings: Settings, *, own_process: bool = False) -> Client:
    """Starts a controller in this process. `own_process` is for our commands, never for a user's program."""
    count_slots(settings.slots, 1)
    if not settings.nodes:
        raise JobmeshError("the list of nodes is empty")
    first_local = next((spec for spec in settings.nodes if spec.reach == "local"), None)
    child = start_child(settings.held_open) if first_local else None
    if own_process:
        import_twisted()
    from jobmesh.controller.client.connections import EmbeddedConnection
    from jobmesh.controller.client.reactor_thread import shared_reactor
    from jobmesh.controller.daemon import Controller

    reactor = shared_reactor()
    client = Client(reactor.callFromThread)
    try:
        store = None
        if settings.dashboard is not None:
            from jobmesh.controller.storage.temporary_store import TemporaryStore

            store = TemporaryStore(reactor)
        controller = Controller(reactor, settings, store)
        connectors = [controller.nodes.add(spec, child if spec is first_local else None) for spec in settings.nodes]
        if settings.dashboard is not None:
            from jobmesh.controller.dashboard import Dashboard, listen

            controller.dashboard = Dashboard(controller.context, listen(settings.dashboard))
    except BaseException:
        if child is not None:
            process, connection = child
            connection.close()
            process.kill()
            process.wait()
        raise
    client.connection = EmbeddedConnection(client, controller)
    for connector in connectors:
        reactor.callFromThread(connector.start)
    return client


def connect(address: str = "", *, start: bool = False, own_process: bool = False) -> Client:
    """Reaches `host[:port]`, or with `home` the user's own standing controller, which `start` starts if need be.

    The address defaults to JOBMESH_CONTROLLER, and then to `home`.
    """
    from jobmesh.controller import home_lock

    address = address or os.environ.get("JOBMESH_CONTROLLER") or "home"
    folder = home()
    if address == "home" and start:
        home_lock.start(folder, None)
    if own_process:
        import_twisted()
    from jobmesh.controller.client.connections import RemoteConnection
    from jobmesh.controller.client.reactor_thread import shared_reactor
    from jobmesh.protocols.net.link import Link
    from jobmesh.protocols.net.transport import start_plain

    reactor = shared_reactor()
    client = Client(reactor.callFromThread)
    if address == "home":
        home_lock.reach(folder).close()

        def dial(link: Link) -> None:
            start_plain(reactor, link, home_lock.reach(folder).detach())

        connection = RemoteConnection(client, reactor, "the controller", dial, is_local=True)
    else:
        from jobmesh.protocols.net import credentials, tls

        target = parse_address(address, CONTROLLER_PORT)
        dialler = tls.Dialler(reactor, credentials.load(os.path.join(folder, "client.pem"), "client"))
        dial_tls = partial(dialler.dial, target, "client")
        connection = RemoteConnection(client, reactor, f"the controller at {target}", dial_tls, is_local=False)
    client.connection = connection
    reactor.callFromThread(connection.dial)
    return client


def dismiss_nodes(identity: str, ssh: str, spellings: Sequence[str], directory: str, seconds: float) -> bool:
    """Has nodes kill the tasks of an embedded controller that has died. Blocks, and says whether all confirmed it."""
    from jobmesh.controller.nodes.orphan_reaper import dismiss

    return dismiss(identity, ssh, spellings, directory, seconds)


def start_standing(options: dict[str, object] | None) -> bool:
    """Starts the user's standing controller, with the last one's options if given none. False if it runs."""
    from jobmesh.controller import home_lock

    return home_lock.start(home(), options)


def standing_runs() -> bool:
    """Raises JobmeshError if it runs on another host."""
    from jobmesh.controller import home_lock

    return home_lock.runs(home())
