#!/usr/bin/env bash
# Makes the environment, and runs caem with the given arguments. With none, it runs the demo.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

make_environment ""
(($#)) || set -- --config=demo
become "$venv/bin/caem" "$@"
