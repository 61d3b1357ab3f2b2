# shellcheck shell=bash
# Sourced by run_all.sh, tests/run.sh and .ci/run.
#
#   set_up [EXTRA]...      sets $python to an interpreter that has rackbook and those extras
#   add_topics [EXTRA]...  then adds the extras of single notebooks, and continues if one fails
#
# An active environment that has rackbook is used as it is, so a torch of your own stays.
# Otherwise .venv is made from the lock file, and brought up to date when that changes.
# RACKBOOK_TORCH=cuda13|cuda12|rocm|cpu chooses the build of torch in .venv, which then stays.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
stamp=$root/.venv/rackbook-installed
chosen_torch=$root/.venv/rackbook-torch

die() {
    echo "rackbook: $*" >&2
    exit 1
}

# Prints the requirements of the given extras that are absent; fails without rackbook.
missing() {
    "$1" -I - "${@:2}" 2>/dev/null <<'PYTHON'
import re, sys
from importlib import metadata

for requirement in metadata.requires("rackbook"):
    wanted, _, marker = requirement.partition(";")
    if any(extra in marker for extra in sys.argv[1:]):
        if not list(metadata.distributions(name=re.match(r"[\w.-]+", wanted)[0])):
            print(wanted.strip())
PYTHON
}

make_venv() {
    local base
    for base in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
        "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
        "$base" -m venv --clear "$root/.venv" ||
            die "could not make $root/.venv. On Debian and Ubuntu, install python3-venv."
        return
    done
    die "no Python 3.11 or later found. Load one, or name it: PYTHON=/path/to/python $0"
}

# Installs the build of torch that the user chose, or that a new .venv needs for this node's driver.
install_torch() {
    local driver build
    [[ -n ${RACKBOOK_TORCH:-} || ! -e $stamp ]] || return 0
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1) || true
    build=$("$python" -I "$root/lib/rackbook/launch/torch_builds.py" "${RACKBOOK_TORCH:-}" "$driver") || exit
    [[ -n $build && $build != "$(cat "$chosen_torch" 2>/dev/null)" ]] || return 0
    echo "rackbook: installing ${build%% *} into $root/.venv; this can take minutes." >&2
    # shellcheck disable=SC2086 # pip's arguments
    "$python" -m pip install --quiet $build >&2 || die "installing ${build%% *} failed."
    echo "$build" >"$chosen_torch"
    rm -f "$stamp" # FBGEMM must match the new torch
}

# Installs rackbook into .venv with the extra given, if any, unless that was done before.
install_once() {
    local extra=$1 log=$root/.venv/pip${1:+-$1}.log pins=$root/requirements.lock wanted
    wanted="$(cat "$root"/{pyproject.toml,requirements.lock} - <<<"$root" | cksum) $extra"
    grep -qxF "$wanted" "$stamp" 2>/dev/null && return
    echo "rackbook: installing ${extra:-rackbook} into $root/.venv; this can take minutes." >&2
    if [[ -e $chosen_torch ]]; then
        grep -v '^torch==' "$pins" >"$root/.venv/pins.txt"
        pins=$root/.venv/pins.txt
    fi
    if ! (
        cd "$root" && "$python" -m pip install -c "$pins" -e ".${extra:+[$extra]}" &&
            { [[ $extra != qebc ]] || "$python" -P -m rackbook install qebc; }
    ) >"$log" 2>&1; then
        tail -n 15 "$log" >&2
        echo "rackbook: installing ${extra:-rackbook} failed; all of the output is in $log." >&2
        return 1
    fi
    echo "$wanted" >>"$stamp"
}

set_up() {
    local absent extra
    python=$(command -v python3 || true)
    if [[ -n $python && ! ${python%/*} -ef $root/.venv/bin ]] && absent=$(missing "$python" "$@"); then
        [[ -z ${RACKBOOK_TORCH:-} ]] ||
            die "RACKBOOK_TORCH applies only to .venv. Deactivate the environment of $python first."
        [[ -z $absent ]] || "$python" -m pip install -r <(echo "$absent") >&2
        return
    fi
    python=$root/.venv/bin/python
    [[ -e $stamp && -x $python ]] || "$python" -m pip --version >/dev/null 2>&1 || make_venv
    install_torch
    for extra in "" "$@"; do
        install_once "$extra" || die "set-up needs a package index."
    done
}

add_topics() {
    local extra
    [[ $python == "$root/.venv/bin/python" ]] || return 0
    for extra; do
        install_once "$extra" ||
            echo "rackbook: continuing without it, which only the $extra notebook needs." >&2
    done
}
