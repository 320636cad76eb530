"""A loopback proxy that delays each direction: python -m ... PORT SECONDS. It prints its own port."""

import asyncio
import sys


async def carry(reader, writer, seconds):
    loop = asyncio.get_running_loop()
    while data := await reader.read(2**16):
        loop.call_later(seconds, writer.write, data)
    loop.call_later(seconds, writer.close)


async def serve(port, seconds):
    async def accepted(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        carriers = carry(near_reader, far_writer, seconds), carry(far_reader, near_writer, seconds)
        await asyncio.gather(*carriers, return_exceptions=True)

    server = await asyncio.start_server(accepted, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2])))
