#!/usr/bin/env bash
# Makes the environment, and runs the quick tests. Arguments go to pytest: -m "" adds the slow tests.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

make_environment test
cd "$root"
become "$venv/bin/python" -m pytest -n "${CAEM_TEST_WORKERS:-2}" --dist loadfile -m "not slow" "$@"
