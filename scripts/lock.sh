#!/usr/bin/env bash
# Rewrite requirements.lock from pyproject.toml. Needs uv. Arguments go to `uv pip compile`, so
# `scripts/lock.sh --upgrade-package torch==2.14.1` moves one pin.
set -euo pipefail
cd "$(dirname "$0")/.."
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
[[ ! -f requirements.lock ]] || cp requirements.lock "$pins"
uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
    --no-annotate --no-header --quiet --output-file "$pins" "$@"
{
    echo "# Written by scripts/lock.sh. CUDA libraries are left to torch, which pins its own."
    grep -vE '^(nvidia-|cuda-|triton)' "$pins"
} >requirements.lock
