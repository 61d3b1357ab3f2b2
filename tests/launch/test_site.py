import pytest

from rackbook.errors import UsageError
from rackbook.launch import site
from support import ROOT


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "rackbook.toml").write_text(text, encoding=encoding)
    return site.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, encoding):
    text = 'Partition\xa0= “gpu”\r\ngpus-per-node = "8"\r\ntime = 01:30:00\r\nmodules = "a b"\r\n'
    assert read(tmp_path, text + "[env]\r\nNCCL_IB_TC = 106\r\n", encoding) == site.Site(
        partition="gpu", gpus_per_node=8, time="01:30:00", modules=["a", "b"], env="NCCL_IB_TC=106"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\npartiton = "gpu"', "line 2: partiton: .*Did you mean 'partition'"),
        ("\n\npartition = gpu", "line 3"),
        ('account = "a\\n#SBATCH --x"', "line 1: account: .*one line"),
        ('\n[env]\nHF_TOKEN = "x"', "line 2: env: HF_TOKEN looks like a secret"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)


def test_gpus_can_be_requested_by_type():
    assert "--gpus-per-node=h100:8" in site.Site(gpus_per_node="h100:8").job_options(None)
    with pytest.raises(UsageError, match="h100:8"):
        site.Site(gpus_per_node="h100")


def test_jobs_take_whole_nodes_unless_told_otherwise():
    assert {"--exclusive", "--mem=0"} <= set(site.Site().job_options(None))
    assert "--mem=0" not in site.Site().overridden(["--mem-per-cpu=2G"]).job_options(None)
    assert "--mem=0" in site.Site().overridden(["--mem-bind=local"]).job_options(None)
    assert "--exclusive" not in site.Site(exclusive=False).job_options(None)


def test_the_example_settings_make_a_script_for_the_example_sweep(cli):
    examples = ROOT / "examples"
    arguments = [
        "run",
        "all",
        "-f",
        examples / "sweep.yaml",
        "--slurm",
        "--time",
        "1.5h",
        "--dry-run",
    ]
    script = cli(*arguments, env={site.VARIABLE: str(examples / "rackbook.toml")}).finish(0).output
    for line in ("#SBATCH --partition=gpu", "#SBATCH --time=90", "module load cuda/12.8"):
        assert line in script.splitlines()
    assert 'ulimit -Sn "$(ulimit -Hn)"' in script
    assert script.count("collectives-dtype=") == 4
