"""The code that runs on each rank."""

from rackbook.collectives.worker.benchmark import main as main
