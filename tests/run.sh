#!/usr/bin/env bash
# Set up, then run the tests. Arguments go to pytest. --quick runs the quick tier, on two cores.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/../scripts/setup.sh"
set_up test
add_topics qebc serving
cd "$root"
[[ " $* " != *" --quick "* ]] || set -- --numprocesses=2 --dist=loadgroup "$@"
# Test this checkout, even in an environment that has another copy installed.
PYTHONPATH=$root/lib exec "$python" -m pytest "$@"
