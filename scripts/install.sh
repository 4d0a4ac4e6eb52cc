#!/usr/bin/env bash
# Sourced by the other scripts: installs the project, with the extras named in $1, and activates its environment.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv="${FASTSPARANA_VENV:-.venv}"
stamp="$venv/installed${1:-}"
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
if ! cmp -s settings.ini "$stamp"; then
  echo "Installing into $venv. torch is a large download."
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".${1:-}"
  cp settings.ini "$stamp"
fi
PATH="$(cd "$venv/bin" && pwd):$PATH"
