"""Each fault ends promptly with its cause, keeps the samples, and leaves no object behind."""

import json
import select
import signal
import socket
import socketserver
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pytest

import rackbook
from support import ENDLESS, wait_until, write_benchmark

pytestmark = pytest.mark.kubernetes

TWO = ["--kubernetes", "--nodelist", "node1,node2", "--out", "o"]


@pytest.fixture(autouse=True)
def _benchmark(tmp_path):
    write_benchmark(
        tmp_path / "own.ipynb", ENDLESS, 'launcher = "auto"\nnodes = None\ndevice = "cpu"'
    )


def failure(namespace, tmp_path, *options):
    namespace.assert_nothing_is_left(namespace.cli("run", "own.ipynb", *options).finish(1))
    result = rackbook.load(tmp_path / "o/own")
    assert result.status == "failed"
    return result.error


def test_an_image_that_cannot_be_pulled(tmp_path, namespace):
    error = failure(namespace, tmp_path, *TWO, "--image", "missing:1")
    assert "missing:1" in error and "ImagePullBackOff" in error and error.startswith("node")


def test_pods_that_cannot_be_scheduled(tmp_path, namespace):
    namespace.settings("wait = 1")
    error = failure(namespace, tmp_path, *TWO, "--gpus-per-node", "8")
    assert "0 of 2" in error and "Insufficient nvidia.com/gpu" in error


def test_only_some_pods_are_scheduled(tmp_path, namespace):
    namespace.settings('wait = 2\nnode_selector = { "kubernetes.io/hostname" = "node1" }')
    error = failure(namespace, tmp_path, *TWO)
    assert "1 of 2" in error and "node1" in error and "node2" in error


def test_a_quota(tmp_path, namespace):
    namespace.settings("wait = 2")
    namespace.kubectl("create", "quota", "small", "--hard=pods=1")
    wait_until(lambda: namespace.find("quota")[0]["status"].get("used"))
    error = failure(namespace, tmp_path, *TWO)
    assert "1 of 2" in error and "exceeded quota: small" in error


def test_missing_rights(tmp_path, namespace):
    namespace.kubectl(
        "patch", "role", "rackbook", "--type=json", '-p=[{"op":"remove","path":"/rules/0"}]'
    )
    error = failure(namespace, tmp_path, *TWO)
    assert 'cannot create resource "jobs"' in error and "role.yaml" in error


def measuring(namespace, tmp_path, *options):
    """Start the endless benchmark, and wait until the samples of both ranks have arrived."""
    command = namespace.cli("run", "own.ipynb", *TWO, *options)

    def has_all_samples():
        assert command.process.poll() is None, command.output
        files = list(tmp_path.glob("o/own/**/*.jsonl"))
        return sum(len(file.read_text().splitlines()) for file in files) == 6

    wait_until(has_all_samples)
    return command


def kept(tmp_path, status):
    result = rackbook.load(tmp_path / "o/own")
    assert result.status == status
    assert len(result.tables["samples"]) == 6 and not result.tables["samples"]["complete"].any()
    return result


def test_a_killed_pod(tmp_path, namespace):
    command = measuring(namespace, tmp_path)
    (pod,) = [it for it in namespace.find("pods") if it["spec"]["nodeName"] == "node2"]
    namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
    namespace.assert_nothing_is_left(command.finish(1, timeout=60))
    result = kept(tmp_path, "failed")
    assert result.findings[0].subjects[0] == "node2" and "deleted" in result.error
    assert pod["metadata"]["name"] not in result.error


def test_a_lost_node(tmp_path, namespace):
    command = measuring(namespace, tmp_path)
    namespace.admin("kill", "node2")
    try:
        namespace.assert_nothing_is_left(command.finish(1, timeout=100))
    finally:
        namespace.admin("revive", "node2")
        namespace.kubectl("wait", "node/node2", "--for=condition=Ready")
        wait_until(lambda: not namespace.kubectl("get", "node/node2", "-ojsonpath={.spec.taints}"))
    assert kept(tmp_path, "failed").environment["lost"] == ["node2"]


class Forwarder(socketserver.ThreadingTCPServer):
    """Passes connections on to the API server, and can cut them."""

    daemon_threads = True

    def __init__(self, address):
        super().__init__(("127.0.0.1", 0), None)
        self.address, self.open = address, set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        self.open.add(client)
        with suppress(OSError), socket.create_connection(self.address) as server:
            peers = {client: server, server: client}
            while data := (sender := select.select(list(peers), [], [])[0][0]).recv(1 << 16):
                peers[sender].sendall(data)
        self.open.discard(client)

    def cut(self):
        for client in (before := set(self.open)):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        return before


def test_a_dropped_connection_repeats_no_sample_and_ctrl_c_cleans_up(tmp_path, namespace, request):
    config = json.loads((tmp_path / "kubeconfig").read_text())
    cluster = config["clusters"][0]["cluster"]
    server = urlsplit(cluster["server"])
    forwarder = Forwarder((server.hostname, server.port or 443))
    request.addfinalizer(forwarder.shutdown)
    cluster["server"] = f"https://127.0.0.1:{forwarder.server_address[1]}"
    cluster["tls-server-name"] = server.hostname
    (tmp_path / "kubeconfig").write_text(json.dumps(config))

    command = measuring(namespace, tmp_path)
    for _ in range(3):  # each new connection reads the logs from their start
        before = forwarder.cut()
        assert before
        wait_until(lambda before=before: forwarder.open - before, 30)
        time.sleep(1)
    command.process.send_signal(signal.SIGINT)
    namespace.assert_nothing_is_left(command.finish(1, timeout=60))
    kept(tmp_path, "interrupted")


def test_without_its_driver_a_job_has_a_deadline_and_cancel_removes_it(tmp_path, namespace):
    command = measuring(namespace, tmp_path, "--time", "5m")
    for action in (psutil.Process.suspend, psutil.Process.kill):  # so that none can clean up
        for process in command.survivors():
            with suppress(psutil.Error):
                action(process)
    command.process.wait()
    (job,) = namespace.find("jobs")
    assert job["spec"]["activeDeadlineSeconds"] == 300
    # Bring the deadline forward, instead of waiting for it.
    namespace.kubectl(
        "patch", "job", job["metadata"]["name"], '-p={"spec":{"activeDeadlineSeconds":1}}'
    )
    wait_until(lambda: all(it["status"]["phase"] != "Running" for it in namespace.find("pods")), 60)
    assert namespace.objects()
    namespace.assert_nothing_is_left(namespace.cli("cancel", "o").finish())
    kept(tmp_path, "failed")
