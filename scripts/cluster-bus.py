"""Relays a Redis Cluster's bus on loopback, and drops the links of one node on request.

usage: cluster-bus.py CUT_FILE ANNOUNCED_PORT:REAL_PORT:NODE_ID...

While CUT_FILE holds a node's id, nothing gets to that node or from it.
"""

import asyncio
import contextlib
import functools
import pathlib
import sys

# Where a bus message names its sender.
SENDER = slice(40, 80)


def cut_node():
    with contextlib.suppress(FileNotFoundError):
        return pathlib.Path(sys.argv[1]).read_text().strip()


async def copy(data, reader, writer, ends):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        data = data or await reader.read(65536)
        while data and cut_node() not in ends:
            writer.write(data)
            await writer.drain()
            data = await reader.read(65536)


async def relay(port, node, reader, writer):
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        start = await reader.readexactly(SENDER.stop)
        ends = {node, start[SENDER].decode()}
        node_reader, node_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(
            copy(start, reader, node_writer, ends), copy(b"", node_reader, writer, ends)
        )


async def main():
    for route in sys.argv[2:]:
        announced, real, node = route.split(":")
        await asyncio.start_server(functools.partial(relay, real, node), "127.0.0.1", announced)
    print("ready", flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
