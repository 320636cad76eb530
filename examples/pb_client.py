"""Runs a command on an agent and shows its output, with nothing of jobmesh: only Twisted and its TLS extra.

python pb_client.py CLIENT.PEM HOST PORT COMMAND...
"""

import sys
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from twisted.internet import defer, error, ssl, task
from twisted.spread import pb


def tls_options(path):
    """client.pem holds a key, its certificate, and the certificate of the mesh's authority."""
    pem = Path(path).read_bytes()
    certificate, authority = x509.load_pem_x509_certificates(pem)
    return ssl.CertificateOptions(
        privateKey=serialization.load_pem_private_key(pem, None),
        certificate=certificate,
        trustRoot=ssl.Certificate.loadPEM(authority.public_bytes(serialization.Encoding.PEM)),
        acceptableProtocols=[b"jobmesh-pb"],
    )


def connect(reactor, host, port, options):
    """Gives the agent's root object."""
    factory = pb.PBClientFactory()
    reactor.connectSSL(host, port, factory, options)
    return factory.getRootObject()


class Printer(pb.Referenceable):
    def __init__(self):
        self.finished = defer.Deferred()

    def remote_output(self, stdout, stderr):
        for stream, data in ((sys.stdout, stdout), (sys.stderr, stderr)):
            stream.buffer.write(data)
            stream.flush()

    def remote_ended(self, code):
        self.finished.callback(code)


async def main(reactor, credentials, host, port, *argv):
    printer = Printer()
    try:
        root = await connect(reactor, host, int(port), tls_options(credentials))
        root.notifyOnDisconnect(lambda _: printer.finished.called or printer.finished.errback(ConnectionError("lost")))
        process = await root.callRemote("spawn", list(argv), observer=printer)
        await process.callRemote("close_stdin")
        code = await printer.finished
    except error.ConnectionClosed:
        sys.exit(f"{host}:{port}: the agent refused {credentials}: its log says why")
    except Exception as failure:
        sys.exit(f"{host}:{port}: {failure}")
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    task.react(main, sys.argv[1:]) if len(sys.argv) > 4 else sys.exit(__doc__)
