"""Which build of torch a driver can run, and how to install it.

Set-up runs this file before anything is installed, so it imports only the standard library.
"""

import re
import sys

# The oldest NVIDIA driver for each major version of CUDA, from the CUDA Toolkit's release notes.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}

PYTORCH_INDEX = "https://download.pytorch.org/whl"
# pip's arguments for each build. 2.10.0 is the last release whose default build is for CUDA 12.
# With `==`, pip would keep an installed `+cpu` build of the same release.
BUILDS = {
    "cuda13": "torch===2.13.0",
    "cuda12": "torch===2.10.0",
    "rocm": f"torch==2.13.0+rocm7.2 --index-url {PYTORCH_INDEX}/rocm7.2",
    "cpu": f"torch==2.13.0+cpu --index-url {PYTORCH_INDEX}/cpu",
}
_LOCKED = "cuda13"  # the build in requirements.lock
CHOICES = f"choose a build with `RACKBOOK_TORCH={'|'.join(BUILDS)} ./run_all.sh`."


def _major(version: str | None) -> int:
    match = re.match(r"\d+", version or "")
    return int(match[0]) if match else 0


def oldest_driver(cuda: str | None) -> int:
    """The oldest NVIDIA driver for a version of CUDA, or 0 if it is not known."""
    return _OLDEST_DRIVER.get(_major(cuda), 0)


def build_for(driver: str | None) -> str | None:
    """The newest build that an NVIDIA driver can run, if there is one."""
    usable = [cuda for cuda, oldest in _OLDEST_DRIVER.items() if oldest <= _major(driver)]
    return next((f"cuda{cuda}" for cuda in reversed(usable) if f"cuda{cuda}" in BUILDS), None)


def how_to_install(build: str) -> str:
    return (
        f"Run `RACKBOOK_TORCH={build} ./run_all.sh`, or in an environment of your own, "
        f"`pip install {BUILDS[build]}`."
    )


def mismatch(
    torch: str | None, built_for: str | None, vendor: str, driver: str | None
) -> str | None:
    """Say why this torch cannot use a node's GPUs, and what to install. None if it should work.

    `built_for` is torch's CUDA or ROCm version, and `vendor` is "nvidia" or "amd".
    """
    is_rocm = bool(built_for) and _major(built_for) < min(_OLDEST_DRIVER)
    if vendor == "amd":
        cause = f"torch {torch} is not a ROCm build, which AMD GPUs need."
        return None if is_rocm else f"{cause} {how_to_install('rocm')}"
    needed = oldest_driver(built_for)
    if is_rocm or not built_for:
        cause = f"torch {torch} was built without CUDA." if torch else "torch is not installed."
    elif 0 < _major(driver) < needed:
        cause = (
            f"torch {torch} is built for CUDA {built_for}, which needs driver {needed} or later, "
            f"but the driver is {driver}."
        )
    else:
        return None
    if build := build_for(driver) if driver else _LOCKED:
        return f"{cause} {how_to_install(build)}"
    return f"{cause} Update the driver to version {_OLDEST_DRIVER[12]} or later."


def _choose(choice: str, driver: str) -> str:
    """pip's arguments for the user's choice. Without one, the lock file's torch stays if it can."""
    build = re.sub(r"[\W_]", "", choice.lower())
    if build and build not in BUILDS:
        sys.exit(f"rackbook: RACKBOOK_TORCH must be one of {', '.join(BUILDS)}, not {choice!r}.")
    if not build and build_for(driver) == "cuda12":
        print(f"rackbook: driver {driver} needs torch's CUDA 12 build.", file=sys.stderr)
        build = "cuda12"
    if cuda := re.fullmatch(r"cuda(\d+)", build or _LOCKED):
        version = BUILDS[cuda[0]].removeprefix("torch===")
        if problem := mismatch(version, cuda[1], "nvidia", driver):
            print(f"rackbook: {problem}", file=sys.stderr)  # other nodes may have a newer driver
    return BUILDS.get(build, "")


if __name__ == "__main__":
    print(_choose(*sys.argv[1:]))
