"""What a rank executes: `python boot.py TASK`, under any Python that has the worker's imports.

rackbook is loaded from beside this file. Putting its parent on the path instead would bring the
notebook's whole site-packages into a container that has a torch of its own.
"""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"rackbook's ranks need Python 3.10 or later, and {sys.executable} is older.")
    here = Path(__file__).resolve().parent
    # As in the notebook, modules of the working directory can be imported; our siblings cannot.
    sys.path[:] = ["", *(entry for entry in sys.path if entry != str(here))]
    spec = importlib.util.spec_from_file_location("rackbook", here.parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["rackbook"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rackbook"])

    from rackbook.launch.rank.runtime import main

    main(sys.argv[1])
