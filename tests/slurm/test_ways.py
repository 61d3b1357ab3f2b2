"""Every way that people use Slurm."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import rackbook
from support import (
    ENDLESS,
    ON_PATH,
    ROOT,
    rank_pids,
    running,
    shown,
    wait_until,
    write_benchmark,
    write_notebook,
    write_timer,
)

pytestmark = pytest.mark.slurm

WHO = """
def worker(rank):
    import os
    rank.record(local=rank.local_index, world=rank.world_size, **{
        name: os.environ.get(name, "unset")
        for name in ("SLURM_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES", "NCCL_ALGO", "INSIDE")
    })
"""


def test_a_job_across_nodes_ends_in_the_same_folder_as_a_local_run(tmp_path, cluster):
    out = 'a b/it\'s "100%j" $HOME'
    values = [
        "collectives=all_reduce",
        "max_bytes=4K",
        "launches=1",
        "ranks_per_node=2",
        "groups=rail",
        "device=cpu",
    ]
    command = cluster.login(
        *shown("README.md", "full --slurm"),
        *("--nodes", "3", "--gpus-per-node", "2", "--out", out),
        *(word for value in values for word in ("-p", value)),
        *(
            "--partition",
            "main",
            "--time",
            "10",
            "--sbatch=--comment=two words",
            "--sbatch=-x node1",
        ),
        env=ON_PATH,
    ).finish(0)
    cluster.assert_nothing_is_left(command)
    for words in ("RUNNING on node[2-4]", "collectives: 0%", "(CPU, not GPU)", "Report: "):
        assert words in command.output
    result = rackbook.load(tmp_path / out / "collectives")
    assert [rank["host"][-1] for rank in result.environment["ranks"]] == list("223344")
    summary = result.tables["summary"]
    assert summary[["ranks", "nodes", "wrong"]].drop_duplicates().to_numpy().tolist() == [[3, 3, 0]]
    assert "6 ranks on 3 nodes" in result.folder.report.read_text()
    job = cluster.ask("scontrol", "show", "job", result.environment["slurm_job"])
    assert "Comment=two words" in job
    assert "OverSubscribe=NO" in job


def test_a_sites_settings_reach_the_script_and_the_ranks(tmp_path, cluster):
    """The container is a stand-in, which overrides the job's variables as a Pyxis image does."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/module").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/modules\n')
    (tmp_path / "bin/module").chmod(0o755)
    (tmp_path / ".bash_profile").write_text(f"PATH={tmp_path}/bin:$PATH")
    (tmp_path / "rackbook.toml").write_text(
        f'nodelist = "node[1-2]"\ngpus_per_node = 4\naccount = "lab"\nmodules = ["cuda/12.8"]\n'
        f'prefix = "env INSIDE=yes NCCL_ALGO=Image"\npython = "{sys.executable}"\n'
        '[env]\nNCCL_ALGO = "Tree"'
    )
    write_benchmark(tmp_path / "own.ipynb", WHO, "device = 'cpu'")
    arguments = ["run", "own", "--slurm", "--out", "o", "-p", "ranks_per_node=2"]
    script = cluster.cli(*arguments, "--dry-run").finish(0).output
    assert not (tmp_path / "o").exists()
    cluster.cli(*arguments, "--wait", env={"HOME": str(tmp_path)}).finish(0)
    assert script.strip() == (tmp_path / "o/slurm/job-1.sbatch").read_text().strip()
    assert "#SBATCH --account=lab\n" in script
    assert (tmp_path / "modules").read_text() == "load cuda/12.8\n"
    samples = rackbook.load(tmp_path / "o/own").tables["samples"]
    assert list(samples["local"]) == [0, 1, 0, 1]
    seen = samples[["world", "SLURM_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES", "NCCL_ALGO", "INSIDE"]]
    assert seen.drop_duplicates().to_numpy().tolist() == [[4, "4", "0,1,2,3", "Tree", "yes"]]


def test_pyxis_is_given_the_image_and_what_the_ranks_must_see(tmp_path, cluster):
    """The test bed has no Pyxis, so a wrapper takes its options off before the real srun."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/srun").write_text(
        f'#!/bin/bash\nfor a; do shift; [[ $a == --container* ]] && echo "$a" >> {tmp_path}/pyxis '
        '|| set -- "$@" "$a"; done\nexec /usr/bin/srun "$@"\n'
    )
    (tmp_path / "bin/srun").chmod(0o755)
    (tmp_path / "rackbook.toml").write_text('container = "~/i.sqsh"\nmounts = ["/data:/data"]')
    write_benchmark(tmp_path / "own.ipynb", WHO)
    path = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin:{os.environ['PATH']}"}
    cluster.cli("run", "own", "--slurm", "--wait", "--out", "o", env=path).finish(0)
    given = {tuple(line.split("=", 1)) for line in (tmp_path / "pyxis").read_text().splitlines()}
    options = dict(given)
    assert len(options) == len(given), "every step must name the same container"
    assert options["--container-image"] == str(Path.home() / "i.sqsh")
    assert options["--container-name"].startswith("rackbook-")
    mounted = {mount.partition(":")[2] for mount in options["--container-mounts"].split(",")}
    assert mounted >= {str(ROOT / "lib/rackbook"), str(tmp_path / "o/own"), "/data"}


def test_a_node_whose_port_is_down_or_slow_is_named(tmp_path, cluster):
    for node, state, rate in [
        (1, "ACTIVE", 400),
        (2, "DOWN", 400),
        (3, "ACTIVE", 400),
        (4, "ACTIVE", 100),
    ]:
        port = tmp_path / f"node{node}/infiniband/mlx5_0/ports/1"
        port.mkdir(parents=True)
        for name, text in {
            "state": state,
            "rate": f"{rate} Gb/sec",
            "link_layer": "InfiniBand",
        }.items():
            (port / name).write_text(text)
    mount = f'mount --bind {tmp_path}/$SLURMD_NODENAME /sys/class && exec "$0" "$@"'
    prefix = json.dumps(["unshare", "--mount", "sh", "-c", mount])
    (tmp_path / "rackbook.toml").write_text(f"prefix = {prefix}\npython = '{sys.executable}'")
    write_benchmark(tmp_path / "own.ipynb", WHO)
    cluster.cli("run", "own", "--slurm", "--nodes", "4", "--wait", "--out", "o").finish(3)
    down, slow = (f for f in rackbook.load(tmp_path / "o/own").findings if f.level == "problem")
    assert (down.subjects, "mlx5_0:1 is down" in down.text) == (["node2"], True)
    assert (slow.subjects, "mlx5_0:1 is at 100 Gbit/s" in slow.text) == (["node4"], True)
    alone = cluster.cli("run", "own", "--slurm", "--nodes", "4", "--each-node", "--wait").finish(3)
    assert down.text in alone.output


@pytest.mark.parametrize("example", ["rackbook.sbatch", "papermill.sbatch"])
def test_the_example_batch_scripts_run(tmp_path, cluster, example):
    (tmp_path / "notebooks").symlink_to(ROOT / "notebooks")
    small = {"max_bytes": "2K", "launches": "1", "device": "cpu", "collectives": "reduce"}
    if example == "papermill.sbatch":
        arguments = [word for pair in small.items() for word in ("-p", *pair)]
    else:
        arguments = [word for pair in small.items() for word in ("-p", "=".join(pair))]
    script = ROOT / "examples" / example
    cluster.login("sbatch", "--gpus-per-node=4", script, *arguments, env=ON_PATH).finish(0)
    wait_until(lambda: not cluster.jobs())
    result = rackbook.load(next(tmp_path.glob("outputs/*/collectives")))
    assert (result.status, set(result.tables["summary"]["nodes"])) == ("passed", {2})
    assert "collectives: 0%" in next(tmp_path.glob("*.log")).read_text()


def test_a_job_that_binds_one_gpu_to_each_task_does_not_bind_our_ranks(tmp_path, cluster):
    write_benchmark(tmp_path / "own.ipynb", WHO, "device = 'cpu'")
    binding = ["--sbatch=--ntasks-per-node=4", "--sbatch=--gpus-per-task=1"]
    cluster.cli("run", "own", "--slurm", *binding, "--wait", "--out", "o").finish(0)
    visible = rackbook.load(tmp_path / "o/own").tables["samples"]["CUDA_VISIBLE_DEVICES"]
    assert list(visible) == ["0,1,2,3"] * 2


def test_starting_it_with_several_tasks_is_caught(tmp_path, cluster):
    write_benchmark(tmp_path / "own.ipynb", WHO)
    srun = ["srun", "--ntasks=2", sys.executable, "-m"]
    for command in (["rackbook", "run", "own"], ["papermill", "own.ipynb", "/dev/null"]):
        started = cluster.login(*srun, *command).finish()
        assert started.process.returncode
        assert "`srun`" in started.output
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("inside_salloc", [True, False])
def test_a_kernel_on_the_login_node_starts_ranks_that_an_interrupt_cancels(
    tmp_path, cluster, inside_salloc
):
    """The kernel is driven as JupyterLab drives it, and outlives the interrupt."""
    launcher = "auto" if inside_salloc else "slurm"
    cell = f"{ENDLESS}\nimport rackbook\n"
    cell += f"rackbook.start('own', launcher={launcher!r}, nodes=2).launch(worker)"
    front_end = (
        "import sys, time; from jupyter_client.manager import start_new_kernel\n"
        "kernel, client = start_new_kernel(); client.execute(sys.argv[1], allow_stdin=True)\n"
        "time.sleep(300)"
    )
    salloc = ["salloc", "--nodes=2"] if inside_salloc else []
    command = cluster.login(*salloc, sys.executable, "-c", front_end, cell)
    ranks = [psutil.Process(pid) for pid in rank_pids(tmp_path)]
    assert len({rank.environ()["SLURMD_NODENAME"] for rank in ranks}) == 2
    kernel = running("ipykernel_launcher", command.survivors())[0]
    os.killpg(kernel.pid, signal.SIGINT)
    folder = next(tmp_path.glob("outputs/*/own"))
    wait_until(lambda: rackbook.load(folder).status == "interrupted")
    assert not psutil.wait_procs(ranks, timeout=10)[1]
    assert len(rackbook.load(folder).tables["samples"]) == 6
    wait_until(lambda: len(cluster.jobs()) == inside_salloc, 20)
    assert kernel.is_running()


RATES = """
import rackbook
def worker(rank):
    rank.record(value=rank.world_size * (60.0 if rank.host == "node3" else 100.0 + rank.launch))
run = rackbook.start("own")
samples = run.launch(worker)
run.save("metrics", samples.assign(case="copy", metric="rate", unit="GB/s", better="higher"))
"""


def test_a_sweep_over_nodes_submits_a_job_a_point_and_draws_the_scaling(tmp_path, cluster):
    write_notebook(tmp_path / "own.ipynb", RATES, parameters="launches = 1\nranks_per_node = 1")
    cluster.cli("run", "own", "--slurm", "--sweep", "nodes=1,2", "--wait", "--out", "o").finish(0)
    found = [rackbook.load(tmp_path / f"o/own-nodes={nodes}").environment for nodes in (1, 2)]
    assert [len(environment["nodes"]) for environment in found] == [1, 2]
    assert found[0]["slurm_job"] != found[1]["slurm_job"]
    assert 'alt="own by nodes (CPU, not GPU)' in (tmp_path / "o/index.html").read_text()


def test_a_rerun_submits_the_same_job_and_its_points_take_turns_in_it(tmp_path, cluster):
    write_timer(tmp_path / "timer.ipynb")
    job = ["--slurm", "--sbatch=--comment=kept", "--interleave", "--expect", "time < 1.5"]
    cluster.cli(
        "run", "timer", "--sweep", "level=1,2", "-plaunches=1", *job, "--wait", "--out", "o"
    ).finish(3)
    cluster.cli("rerun", "o", "--wait", "--junit", "j.xml", "--out", "again").finish(3)
    assert "--comment=kept" in (tmp_path / "again/slurm/job-1.sbatch").read_text()
    points = [rackbook.load(tmp_path / f"again/timer-level={level}") for level in (1, 2)]
    assert len({point.environment["slurm_job"] for point in points}) == 1
    assert (tmp_path / "j.xml").read_text().count("<failure") == 1


def test_each_node_runs_by_itself_and_the_one_that_stands_out_is_named(tmp_path, cluster):
    write_notebook(tmp_path / "own.ipynb", RATES, parameters="launches = 3")
    arguments = ["--slurm", "--nodes", "4", "--each-node", "--wait", "--out", "o"]
    output = cluster.cli("run", "own", *arguments).finish(3).output
    for node in ("node1", "node2", "node3", "node4"):
        result = rackbook.load(tmp_path / f"o/own-node={node}")
        assert {result.environment["host"], *result.tables["samples"]["host"]} == {node}
    for text in (output, (tmp_path / "o/index.html").read_text()):
        assert text.count("worse than its peers") == text.count("--nodelist=node3") == 1


def test_two_jobs_on_the_same_nodes_do_not_disturb_each_other(tmp_path, cluster):
    worker = """
def worker(rank):
    import glob, time, torch, torch.distributed as dist
    rank.join()
    open(f"met-{rank.seed}-{rank.index}", "w")
    while len(glob.glob("met-*")) < 4:
        time.sleep(0.1)
    total = torch.tensor([rank.seed])
    dist.all_reduce(total)
    rank.record(total=total.item())
"""
    write_benchmark(tmp_path / "own.ipynb", worker, "seed = 0")
    (tmp_path / "rackbook.toml").write_text('exclusive = false\nnodelist = "node[1-2]"')
    commands = {
        seed: cluster.cli("run", "own", "--slurm", "--wait", "-p", f"seed={seed}", "--out", seed)
        for seed in (1, 10)
    }
    for seed, command in commands.items():
        command.finish(0)
        samples = rackbook.load(tmp_path / f"{seed}/own").tables["samples"]
        assert (list(samples["host"]), set(samples["total"])) == (["node1", "node2"], {2 * seed})
