"""A stand-in for frpc, the program behind Gradio's share links. It forwards a port on loopback, and goes nowhere."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def main(app_port):
    async def forward(from_visitor, to_visitor):
        from_app, to_app = await asyncio.open_connection("127.0.0.1", app_port)
        await asyncio.gather(copy(from_visitor, to_app), copy(from_app, to_visitor))

    server = await asyncio.start_server(forward, "127.0.0.1", 0)
    print(f"start proxy success: http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[sys.argv.index("-l") + 1])))
