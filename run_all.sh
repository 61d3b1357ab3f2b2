#!/usr/bin/env bash
# Set up, then `rackbook run` with these arguments: every notebook, unless some are named.
# `./run_all.sh check ...` runs `rackbook check` instead.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/scripts/setup.sh"
set_up
[[ ${1:-} != check ]] || exec "$python" -P -m rackbook "$@"
export RACKBOOK_NOTEBOOKS=all
# If the arguments are wrong, nothing is listed, and the run below says why.
mapfile -t extras < <("$python" -P -m rackbook run --list-extras "$@" 2>/dev/null | sed -n 's/^extra //p')
add_topics "${extras[@]}"
exec "$python" -P -m rackbook run "$@"
