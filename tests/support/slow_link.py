"""A loopback proxy for a line that is narrow or long. Its queue has no end, like the worst of routers."""

import asyncio
import threading

PACKET_BYTES = 4096


class Line:
    """One direction. All connections share it, in the order of arrival."""

    def __init__(self, bits_per_second, seconds):
        self._rate, self._seconds, self._free_at = bits_per_second / 8, seconds, 0.0

    def arrival(self, size, now):
        self._free_at = max(now, self._free_at) + size / self._rate
        return self._free_at + self._seconds


class SlowLink:
    def __init__(self, bits_per_second, round_trip=0.0):
        self.connections = 0
        self._lines = [Line(bits_per_second, round_trip / 2) for _ in range(2)]
        self._read_bytes = max(PACKET_BYTES, int(bits_per_second / 8000))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._servers = []
        self._thread.start()

    def to(self, port):
        """Returns the port that leads there."""
        self._servers.append(self._run(asyncio.start_server(lambda *near: self._join(port, *near), "127.0.0.1", 0)))
        return self._servers[-1].sockets[0].getsockname()[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _stop(self):
        for server in self._servers:
            server.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _join(self, port, near_reader, near_writer):
        self.connections += 1
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        there, back = asyncio.Queue(), asyncio.Queue()
        await asyncio.gather(
            self._take(near_reader, self._lines[0], there),
            self._take(far_reader, self._lines[1], back),
            self._give(there, far_writer),
            self._give(back, near_writer),
            return_exceptions=True,
        )

    async def _take(self, reader, line, queue):
        try:
            while data := await reader.read(self._read_bytes):
                queue.put_nowait((line.arrival(len(data), self._loop.time()), data))
        finally:
            queue.put_nowait(None)

    async def _give(self, queue, writer):
        try:
            while packet := await queue.get():
                await asyncio.sleep(packet[0] - self._loop.time())
                if not writer.is_closing():
                    writer.write(packet[1])
        finally:
            writer.close()
