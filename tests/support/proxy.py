"""A loopback proxy that can cut or stall the links that pass through it."""

import select
import socket
import threading


class Proxy:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"agent://127.0.0.1:{self.port}"
        self.refusing = False
        self.connections = 0
        self.cut_after = None  # a function that gives, for each connection, the bytes to pass before cutting it
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self):
        self._flowing.clear()

    def restore(self):
        self.refusing = False
        self._flowing.set()

    def cut(self, refuse=False):
        self.refusing = refuse
        for end in list(self._sockets):
            _shut(end)

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.cut()
        self.restore()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        with near:
            self._flowing.wait()
            try:
                if not self.refusing:
                    with socket.create_connection(self._target) as far:
                        self.connections += 1
                        self._pass(near, far)
            except OSError:
                pass

    def _pass(self, near, far):
        budget = self.cut_after() if self.cut_after else float("inf")
        self._sockets |= {near, far}
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while budget > 0:
                for source in select.select([near, far], [], [])[0]:
                    self._flowing.wait()
                    if not (data := source.recv(int(max(1, min(2**16, budget))))):
                        return
                    budget -= len(data)
                    (far if source is near else near).sendall(data)
        finally:
            self._sockets -= {near, far}


def _shut(end):
    try:
        end.shutdown(socket.SHUT_RDWR)
    except OSError:
        pass
