# Sourced by launch/demo, launch/test and .ci/run. Moves to the top of the checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

find_python() {
  local name
  for name in ${PYTHON:+"$PYTHON"} python3 python python3.{14,13,12,11}; do
    "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$name" && return
  done
  echo "distnet needs Python 3.11 or newer; install it, or set PYTHON to its path" >&2
  return 1
}

# use_environment FOLDER EXTRAS [PACKAGE...]: put a virtual environment that holds this checkout first on PATH.
use_environment() {
  local folder=$PWD/$1 extras=${2:+[$2]} python stamp
  shift 2
  stamp=$folder/installed-$({ echo "$folder $extras $*" && cat pyproject.toml; } | cksum | cut -d ' ' -f 1)
  if [[ ! -e $stamp ]]; then
    echo "Installing distnet$extras in $folder" >&2
    if ! "$folder/bin/python" -m pip --version &>/dev/null; then
      python=$(find_python)
      "$python" -m venv --clear "$folder"
    fi
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".$extras" "$@"
    touch "$stamp"
  fi
  export PATH=$folder/bin:$PATH PYTHON=$folder/bin/python
}
