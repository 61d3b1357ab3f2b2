import os
from importlib.util import find_spec

# Without TorchRec these cannot even be collected. Under CI that is a failure.
if not find_spec("torchrec") and not os.environ.get("CI"):
    collect_ignore = ["test_accelerated.py", "test_models.py"]
