#!/usr/bin/env bash
# bash run.sh [study options]    install into .venv, then run the study
# bash run.sh test [options]     install into .venv, then run the tests
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
python=$here/.venv/bin/python
[[ $OSTYPE == msys* || $OSTYPE == cygwin* ]] && python=$here/.venv/Scripts/python

recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }

make_venv() { # macOS's own python3 is too old, so look further
    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.15 python; do
        recent "$candidate" && "$candidate" -m venv --clear "$here/.venv" && return
    done
    rm -rf "$here/.venv"
    echo "error: Bamboo needs Python 3.15 or later, with venv; install one, or name it in PYTHON" >&2
    exit 1
}

install() { # unless this very list is installed already, so that later runs work offline
    local list=$here/$1 stamp=$here/.venv/installed-${1//\//-}
    cmp -s "$list" "$stamp" || { "$python" -m pip install -r "$list" && cp "$list" "$stamp"; }
}

recent "$python" || make_venv
install requirements.txt
install requirements-hub.txt
if [[ ${1:-} == test ]]; then
    install tests/requirements.txt
    cd "$here"
    exec "$python" -m pytest -n 2 "${@:2}"
fi
PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m bamboo study "$@"
