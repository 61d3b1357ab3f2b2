"""The first process of a Kubernetes pod. It starts the node's ranks, and relays what they write."""

import base64
import io
import json
import os
import signal
import socket
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from rackbook.launch import processes
from rackbook.launch.rank.pod_log import Writer
from rackbook.launch.rank.protocol import HEARTBEAT_S, START_UP_S, Decoder
from rackbook.record.provenance import hostname

_INPUTS = Path("/rackbook/inputs/files")
_FILES_S = 0.5


def main(path: str) -> None:
    launch = json.loads(Path(path).read_text(encoding="utf-8"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # process 1 would ignore it
    processes.allow_many_sockets()
    if _INPUTS.exists():
        archive = io.BytesIO(base64.b64decode(_INPUTS.read_bytes()))
        zipfile.ZipFile(archive).extractall(launch["folders"][0])
    log = Writer(list(map(Path, launch["folders"])), print)
    if "command" not in launch:  # this Job only finds the nodes, and is deleted once all pods run
        time.sleep(START_UP_S)
        return
    is_first_pod = os.environ["JOB_COMPLETION_INDEX"] == "0"
    address = (_tell_address if is_first_pod else _ask_address)(launch, log)
    _run_ranks(launch, address, log)
    log.send(end=True)


# A pod's index says nothing about its node, but each rank must stay on its node in every launch.
# So the pod with index 0, whose name is known, tells the others the address of rank 0's pod.


def _own_address(launch: dict[str, Any]) -> str:
    """This pod's address if it has rank 0, else nothing."""
    return os.environ["POD_IP"] if hostname() == launch["hosts"][0] else ""


def _tell_address(launch: dict[str, Any], log: Writer) -> str:
    family = socket.AF_INET6 if ":" in os.environ["POD_IP"] else socket.AF_INET
    address, deadline = _own_address(launch), time.monotonic() + START_UP_S
    peers: list[socket.socket] = []
    with socket.create_server(("", launch["port"]), family=family, backlog=4096) as server:
        server.settimeout(HEARTBEAT_S)
        while len(peers) < launch["nodes"] - 1:
            if time.monotonic() > deadline:
                sys.exit("not all pods reached this one. Check the NetworkPolicies and the DNS")
            log.send()
            with suppress(TimeoutError):
                peers.append(server.accept()[0])
                address = peers[-1].makefile().readline().strip() or address
    for peer in peers:
        with peer:
            peer.sendall(f"{address}\n".encode())
    return address


def _ask_address(launch: dict[str, Any], log: Writer) -> str:
    deadline = time.monotonic() + START_UP_S
    while True:
        log.send()
        try:
            first = socket.create_connection((launch["first_pod"], launch["port"]), HEARTBEAT_S)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"cannot reach the first pod ({error}). Check the NetworkPolicies and DNS")
            time.sleep(0.5)
    with first:
        first.sendall(f"{_own_address(launch)}\n".encode())
        while True:
            with suppress(TimeoutError):
                return first.recv(100).decode().strip() or sys.exit("the first pod has ended")
            log.send()


def _run_ranks(launch: dict[str, Any], address: str, log: Writer) -> None:
    per_node = launch["per_node"]
    first = launch["hosts"].index(hostname()) * per_node
    env = {**os.environ, **launch["env"], "MASTER_ADDR": address}
    ranks = processes.spawn_ranks(launch["command"], env, first, per_node, launch["nodes"])
    working, decoder, synced, beat = dict(ranks), Decoder(), 0.0, 0.0
    exited: dict[processes.Process, int] = {}
    try:
        for batch in processes.lines(ranks):
            events = [decoded[1] for decoded in map(decoder.feed, batch) if decoded]
            has_finished = exited or any(it.get("kind") in ("done", "error") for it in events)
            # The notebook reads a rank's files as soon as it hears that the rank has finished.
            if has_finished or time.monotonic() - synced > _FILES_S:
                log.send_files(only_growing=not has_finished)
                synced = time.monotonic()
            for line in batch:
                log.send(line=line[:2000])
            for process, rank in exited.items():  # one round later, after their last lines
                del working[process]
                how = processes.describe_exit(process.returncode)
                log.send(line=f"kubernetes: rank {rank}: {how}")
            if not working:
                return
            exited = {it: rank for it, rank in working.items() if it.poll() is not None}
            if time.monotonic() - beat > HEARTBEAT_S:
                log.send()
                beat = time.monotonic()
    finally:
        processes.stop(ranks)
        log.send_files(only_growing=True)
