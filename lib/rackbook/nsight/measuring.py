"""Get the profiles of a run: read the given captures, or run the built-in job."""

import tempfile
from pathlib import Path

from rackbook.notebook.progress import say
from rackbook.nsight.analysis.profile import Profile
from rackbook.nsight.spec import Study
from rackbook.prose import count, listing
from rackbook.record.folder import RunFolder, comes_true, explained
from rackbook.run import Run


def capture(study: Study, run: Run) -> list[Profile]:
    """Return a list of profiles to pass to `Analysis`.

    If `study.captures` is set, the list has one profile of those files. Otherwise the built-in job
    runs, and there is one profile per launch. Its raw captures are written beside the run folder.
    """
    options = study.step, study.group_size, study.communication
    if study.captures:
        profile = Profile(study.captures, *options)
        hosts = listing(profile.ranks["host"].dropna().unique(), 4)
        read = count(profile.ranks["source"].nunique(), "capture")
        run.environment["imported"] = f"{read} of {profile.label}" + (hosts and f" ({hosts})")
        return [profile]

    # A capture contains the environment, so it must stay out of the run folder, which is shared.
    with explained(beside := RunFolder(run.folder.parent).captures):
        beside.mkdir(exist_ok=True)
        folder = tempfile.mkdtemp(prefix=f"{run.folder.name}-", dir=beside)
    job = {name: getattr(study, name) for name in ("parallelism", "width", "steps", "late_rank")}
    made = run.launch("rackbook.nsight.worker:main", job | {"folder": folder})
    comes_true(lambda: all(Path(path).exists() for path in made["capture"]))
    run.environment["captures"] = folder
    say(f"The raw captures are in {folder}. They contain the environment, so do not share them.")
    launches = made.groupby("launch")["capture"]
    return [Profile(list(paths), *options) for _, paths in launches]
