"""The process that follows the pods of one launch, as srun follows the tasks of a step.

It prints the ranks' events, and writes their files into the run folder. It reads the logs through
one `kubectl proxy` on a private socket, so that it needs no process per pod.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp

from rackbook.errors import Error
from rackbook.launch import processes
from rackbook.launch.kubernetes import pods
from rackbook.launch.kubernetes.kubectl import Kubectl, Object
from rackbook.launch.kubernetes.manifests import CONTAINER
from rackbook.launch.rank.pod_log import Reader

_STALLED_S = 10  # a pod writes at least every two seconds
_GIVE_UP_S = 100  # longer than Kubernetes takes to notice that a node is lost


class Follower:
    """Reads the log of one pod to its end, and connects again whenever the stream breaks."""

    def __init__(self, api: aiohttp.ClientSession, pod: Object, orders: dict[str, Any]) -> None:
        self._api, self._node = api, pods.node_of(pod)
        self._path = f"/api/v1/namespaces/{orders['namespace']}/pods/{pod['metadata']['name']}"
        first = orders["hosts"].index(self._node) * orders["per_node"]
        self._ranks = range(first, first + orders["per_node"])
        self._reader = Reader(self._node, list(map(Path, orders["folders"])), print)
        self._heard = time.monotonic()

    async def follow(self) -> None:
        while True:
            # The state is read first, so that a pod which has ended gets one more whole read.
            pod = await self._state()
            ending = "was deleted" if pod == {} else pod and pods.how_it_ended(pod)
            with suppress(aiohttp.ClientError, TimeoutError):
                await self._read_log()
            silence = time.monotonic() - self._heard
            if self._reader.has_ended:
                return
            if pod and pods.is_unreachable(pod) and silence > _STALLED_S:
                print(f"kubernetes: node {self._node}: was lost when its node failed")
                return
            if ending:
                said = self._reader.last_words and f", after printing: {self._reader.last_words}"
                for rank in self._ranks:
                    print(f"kubernetes: rank {rank}: ended because its pod {ending}{said}")
                return
            if silence > _GIVE_UP_S:
                raise Error(
                    f"the log of the pod on {self._node} cannot be read. Check `kubectl logs`"
                )
            await asyncio.sleep(0.5)

    async def _state(self) -> Object | None:
        """The pod, which is empty if it no longer exists. None if the API server does not say."""
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._api.get(self._path) as answer:
                if answer.ok:
                    return dict(await answer.json())
                if answer.status == 404:
                    return {}
        return None

    async def _read_log(self) -> None:
        query = {"container": CONTAINER, "follow": "true"}
        async with self._api.get(f"{self._path}/log", params=query) as answer:
            if answer.status == 403:
                raise Error("the pods' logs are forbidden. Ask for the right to get `pods/log`")
            answer.raise_for_status()
            async for line in answer.content:
                if line.endswith(b"\n") and self._reader.feed(line.decode(errors="replace")):
                    self._heard = time.monotonic()
                if self._reader.has_ended:
                    return


async def _follow(socket: Path, started: list[Object], orders: dict[str, Any]) -> None:
    connector = aiohttp.UnixConnector(str(socket), limit=0)
    timeout = aiohttp.ClientTimeout(sock_read=_STALLED_S)
    async with aiohttp.ClientSession(
        "http://localhost", connector=connector, timeout=timeout
    ) as api:
        await asyncio.gather(*(Follower(api, pod, orders).follow() for pod in started))


def main(orders: dict[str, Any]) -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    kubectl, parent = Kubectl(orders["context"], orders["namespace"]), os.getppid()
    # A socket's path has a short limit.
    with tempfile.TemporaryDirectory(prefix="rackbook-", dir="/tmp") as private:
        socket = Path(private, "api")
        proxy = processes.spawn(kubectl.command("proxy", f"--unix-socket={socket}"), os.environ)
        try:
            started = kubectl.find("pods", f"--selector=job-name={orders['job']}")
            asyncio.run(_follow(socket, started, orders))
        except Error as error:
            sys.exit(str(error))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            proxy.kill()
            if os.getppid() != parent:  # the notebook was killed, so free the GPUs for it
                kubectl.run("delete", "jobs.batch", orders["job"], "--wait=false")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
