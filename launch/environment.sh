# Sourced by launch/demo, launch/test and .ci/run. Moves to the top of the checkout.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The interpreter behind a command, if it is new enough.
interpreter() {
  "$@" -c 'import sys; sys.exit(1) if sys.version_info < (3, 14) else print(sys.executable)' 2>/dev/null
}

# pyenv obeys .python-version even where that version is not installed, so its other versions are asked for by number.
find_python() {
  local version
  if [[ -n ${PYTHON:-} ]]; then
    interpreter "$PYTHON" || interpreter env "PYENV_VERSION=${PYTHON#python}" "$PYTHON" && return
    echo "distnet needs Python 3.14 or newer, and PYTHON=$PYTHON is not that" >&2
    return 1
  fi
  interpreter python3 || (cd / && interpreter python3) && return
  for version in 3.14 3.15; do
    interpreter env "PYENV_VERSION=$version" "python$version" && return
  done
  echo "distnet needs Python 3.14 or newer; install it, or set PYTHON to its path" >&2
  return 1
}

# use_environment FOLDER EXTRAS: put a virtual environment that holds this checkout first on PATH.
# One that exists is kept, unless its Python is too old or is another version than PYTHON names.
use_environment() {
  local folder=$PWD/$1 extras=[$2] python stamp
  if [[ -z ${PYTHON:-} && -n $(interpreter "$folder/bin/python") ]]; then
    python=$folder/bin/python
  else
    python=$(find_python)
  fi
  if [[ ! -e $folder/bin/pip || $("$folder/bin/python" -V 2>&1) != "$("$python" -V)" ]]; then
    "$python" -m venv --clear "$folder"
  fi
  stamp=$folder/installed-$({ echo "$folder $extras" && cat pyproject.toml; } | cksum | cut -d ' ' -f 1)
  if [[ ! -e $stamp ]]; then
    echo "Installing distnet$extras in $folder, on $("$python" -V)" >&2
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --editable ".$extras"
    touch "$stamp"
  fi
  unset PYTHONDONTWRITEBYTECODE # modules are compiled on first use, which halves the time to install
  export PATH=$folder/bin:$PATH PYTHON=$folder/bin/python
}
