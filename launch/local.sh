#!/usr/bin/env bash
# Makes the environment, and runs caem with the given arguments. With none, it trains the paper's method, at the
# small size, on the made-up demo data.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

make_environment ""
(($#)) || set -- --config=demo
become "$venv/bin/caem" "$@"
