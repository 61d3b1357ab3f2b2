"""The code that runs on each rank."""

from rackbook.node_health.worker.benchmark import main as main
