#!/usr/bin/env bash
# Installs the package and runs the demo, which takes this script's arguments.
set -euo pipefail
start="$PWD"
source "$(dirname "$0")/install.sh" ""
cd "$start"
exec python -m fastsparana demo "$@"
