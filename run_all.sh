#!/usr/bin/env bash
# Set up, then `rackbook run` with these arguments: every notebook, unless some are named.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/scripts/setup.sh"
set_up
RACKBOOK_NOTEBOOKS=all exec "$python" -P -m rackbook run "$@"
