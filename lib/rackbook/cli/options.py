"""The command group, and the options that several commands share."""

from pathlib import Path

import click

from rackbook.cli import terminal

PATH = click.Path(path_type=Path)
run_folder = click.argument("folder", metavar="RUN", type=PATH)
wait_flag = click.option("--wait", is_flag=True, help="Follow the job, and exit with its status.")
verbose_flag = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, value: context.meta.update({terminal.VERBOSE: value}),
    help="Also print the notes of each notebook.",
)
out_option = click.option(
    "--out", metavar="DIR", type=PATH, help="The run folder. [outputs/<time>-<id>]"
)
expect_option = click.option(
    "--expect",
    multiple=True,
    metavar="RULE|FILE",
    help="Acceptance rule, such as 'all_reduce plateau >= 400 GB/s'. Exits with 3 if not met.",
)
tolerance_option = click.option(
    "--tolerance", metavar="SHARE", help="A smaller change counts as no change. [5%]"
)
junit_option = click.option(
    "--junit", metavar="FILE", type=PATH, help="Copy junit.xml here when the run ends."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="rackbook")
def rackbook() -> None:
    """Benchmark machine-learning clusters, with notebooks that say what is slow and why."""
