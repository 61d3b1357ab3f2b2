"""What the runner does for a plan whose ranks run on Kubernetes."""

import os
from pathlib import Path

from rackbook.launch import site
from rackbook.launch.kubernetes import launcher, manifests
from rackbook.launch.site import Site
from rackbook.record.folder import explained
from rackbook.suite import catalog
from rackbook.suite.plan import Plan


def prepare(plan: Plan) -> None:
    """Give the kernels the command's settings, and a file in which to agree on their nodes."""
    with explained(plan.run.path):
        plan.run.nodes.unlink(missing_ok=True)
    os.environ[site.VARIABLE] = str(plan.run.plan.resolve())
    os.environ[launcher.NODES_VARIABLE] = str(plan.run.nodes.resolve())


def first_manifests(plan: Plan) -> str:
    """The objects that a run creates first. This also checks the settings."""
    settings, parameters = Site(**plan.site), plan.points[0].parameters
    launcher.check_settings(settings)
    if any(catalog.read(Path(it.notebook)).needs_mpi(it.parameters) for it in plan.points):
        launcher.refuse_mpi()
    python = launcher.python_of(parameters.get("python"), settings)
    nodes = launcher.requested_nodes(parameters.get("nodes"), settings)
    config, *others = manifests.for_launch(settings, "dry-run", 1, python, *nodes)
    config["data"]["code"] = "(the rackbook package, as a zip file in base64)"
    about = "# This Job finds the nodes. Each launch is a Job like it, pinned to those nodes.\n"
    return about + manifests.as_yaml([config, *others])
