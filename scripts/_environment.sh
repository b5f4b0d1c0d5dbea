# Sourced by the scripts beside it and by .ci/run.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# use_environment [EXTRA]: installs the checkout into .venv, unless that is done, and activates it.
use_environment() {
  local extra=${1:-} python=${PYTHON:-python3} wanted
  local stamp=$venv/installed-${extra:-base}
  wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"

  if [[ ! -x $venv/bin/python || ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    if ! "$venv/bin/python" -m pip --version &>/dev/null; then
      if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' &>/dev/null; then
        echo "fntrainer needs Python 3.11 or later, which '$python' is not. Set PYTHON to one." >&2
        exit 1
      fi
      rm -f "$venv"/installed-*
      "$python" -m venv "$venv"
    fi
    echo "Installing into $venv" >&2
    rm -f "$stamp"
    (cd "$root" && "$venv/bin/python" -m pip install --quiet \
      --constraint constraints.txt --editable ".${extra:+[$extra]}" >&2) || exit
    # Written last, so that a failed or interrupted install is tried again.
    echo "$wanted" >"$stamp"
    if [[ $extra == dev ]]; then cp "$stamp" "$venv/installed-test"; fi # The one includes the other.
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
