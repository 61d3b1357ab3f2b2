"""The code that runs on a rank. It needs only torch."""

from rackbook.training.worker.benchmark import main
