"""The client process: it reads tasks from stdin, sends its share of the load, and prints results.

Tasks and results are JSON, one per line. The process does no other work while tokens arrive.
"""

import asyncio
import gc
import sys

import orjson
import uvloop

from rackbook.launch import processes
from rackbook.serving.worker.client import Client, Row
from rackbook.serving.worker.endpoint import Endpoint
from rackbook.serving.worker.load import LoadGenerator
from rackbook.serving.worker.prompts import Prompts


def _report(message: Row) -> None:
    sys.stdout.buffer.write(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))
    sys.stdout.buffer.flush()


async def _serve() -> None:
    clients: dict[tuple[str, bool], Client] = {}
    while line := await asyncio.to_thread(sys.stdin.buffer.readline):
        task = orjson.loads(line)
        if "endpoint" not in task:  # a request to load the prompts
            Prompts(**task["prompts"]).make(0)
            gc.freeze()
            _report({"done": {}})
            continue
        endpoint = Endpoint(**task["endpoint"])
        if (key := (endpoint.name, endpoint.keep_alive)) not in clients:
            clients[key] = Client(endpoint, task["timeout"])
        client = clients[key]
        client.endpoint = endpoint
        work = LoadGenerator(client, task, _report).run() if "requests" in task else client.models()
        _report({"done": await work})


if __name__ == "__main__":
    processes.allow_many_sockets()
    uvloop.run(_serve())
