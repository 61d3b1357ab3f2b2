"""A real Kubernetes control plane with four stand-in nodes. `.ci/run` starts and stops it."""

import json
import shlex
import subprocess
import sys
import uuid

import pytest
import yaml

from support import RACKBOOK, ROOT, SHARED, need, wait_until

TESTBED = SHARED / "tools" / "k8s-testbed"


class Namespace:
    """A new namespace, and a user who has only the rights of the Role that rackbook ships."""

    def __init__(self, folder, spawn, admin_env):
        self._folder, self._spawn, self.admin_env = folder, spawn, admin_env
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.kubectl("create", "namespace", self.name)
        self.kubectl("apply", "-f", ROOT / "examples/kubernetes/role.yaml")
        self.token = self.kubectl("create", "token", "rackbook").strip()
        config = json.loads(self.kubectl("config", "view", "--raw", "--flatten", "-ojson"))
        config["users"][0]["user"] = {"token": self.token}
        config["contexts"][0]["context"]["namespace"] = self.name
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.env = admin_env | {"KUBECONFIG": str(folder / "kubeconfig")}
        self.settings()

    def admin(self, *arguments):
        subprocess.run([TESTBED, *arguments], check=True, capture_output=True)

    def kubectl(self, *arguments, stdin=None):
        command = ["env", *map("=".join, self.admin_env.items()), "kubectl", "-n", self.name]
        done = subprocess.run([*command, *arguments], input=stdin, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout

    def create(self, *objects):
        self.kubectl("create", "-f-", stdin=yaml.safe_dump_all(objects))

    def find(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-ojson"))["items"]

    def settings(self, table="", python=sys.executable):
        """A stand-in node pulls no image, so the ranks use a Python of this machine."""
        text = f'python = "{python}"\n[kubernetes]\nimage = "torch"\n{table}\n'
        (self._folder / "rackbook.toml").write_text(text)

    def start(self, *command):
        return self._spawn(*command, env=self.env)

    def cli(self, *arguments):
        return self.start(*RACKBOOK, *arguments)

    def objects(self):
        names = (it["metadata"]["name"] for it in self.find("jobs,pods,services,configmaps"))
        return [name for name in names if name.startswith("rackbook")]

    def assert_nothing_is_left(self, command):
        wait_until(lambda: not self.objects(), 10)
        command.assert_nothing_is_left()


@pytest.fixture(scope="session")
def admin_env():
    told = TESTBED.exists() and subprocess.run([TESTBED, "env"], capture_output=True, text=True)
    need(told and not told.returncode, "no Kubernetes test bed is up (k8s-testbed up 4)")
    script = f"{told.stdout}\n" + 'printf "%q %q" "$PATH" "$KUBECONFIG"; kubectl get nodes >&2'
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    need(not done.returncode, "the Kubernetes test bed does not answer (k8s-testbed up 4)")
    return dict(zip(["PATH", "KUBECONFIG"], shlex.split(done.stdout), strict=True))


@pytest.fixture
def namespace(tmp_path, spawn, admin_env):
    made = Namespace(tmp_path, spawn, admin_env)
    yield made
    made.kubectl("delete", "jobs", "--all", "--wait=false")
    made.kubectl("delete", "namespace", made.name, "--wait=false")
