#!/usr/bin/env bash
# Run every test of a CUDA path with the active Python. That needs pytest, torch, numpy and, for
# a topic's tests, its engine; rackbook need not be installed. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || {
    echo "rackbook: $python has no torch that sees a GPU. Name another: PYTHON=/path/to/python $0" >&2
    exit 1
}
PYTHONPATH=$PWD/lib${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m pytest --noconftest -m gpu tests/*/test_gpu.py "$@"
