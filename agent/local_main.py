"""An agent that a controller starts for itself, and that serves no other.

With no argument it talks on the socket that is its stdin, and dies with that socket. Given a path, it
outlives its links and takes new ones on the Unix socket there.
"""

import os
import sys

from jobmesh.agent.standalone import leave, serve, start_agent
from jobmesh.protocols.net.addresses import listen_unix


def main() -> None:
    if len(sys.argv) > 1:
        from jobmesh.agent.ssh_bootstrap import is_own

        path = os.path.abspath(sys.argv[1])
        serve(listen_unix(path), is_own, on_exit=lambda: os.unlink(path))
    else:
        serve_stdin()


def serve_stdin() -> None:
    agent = start_agent(lambda: agent.stop(leave), elastic=True)
    from jobmesh.protocols.net.transport import start_plain

    link = agent.new_link()
    link.on_end.append(lambda _: leave())
    start_plain(agent.reactor, link, 0)
    agent.reactor.run(installSignalHandlers=False)
