# shellcheck shell=bash
# Sourced by the launchers.
#   CAEM_VENV     where the environment lives (default: .venv in the checkout)
#   CAEM_EXTRAS   extras to install, such as cuda or video,torch
#   CAEM_DRY_RUN  if set, print each command instead of running it
#   PYTHON        the interpreter that makes the environment (default: python3)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${CAEM_VENV:-$root/.venv}

# On a CPU, XLA maps fresh memory for each step, and faulting in small pages is slow. Your own value is kept.
if [[ ${GLIBC_TUNABLES:-} != *glibc.malloc.hugetlb* ]]; then
  export GLIBC_TUNABLES=${GLIBC_TUNABLES:+$GLIBC_TUNABLES:}glibc.malloc.hugetlb=1
fi

quoted() {
  local line
  printf -v line '%q ' "$@"
  printf '%s\n' "${line% }"
}

run() {
  if [[ -n ${CAEM_DRY_RUN:-} ]]; then quoted "$@"; else "$@"; fi
}

# Replaces the shell, so that signals and the exit status belong to the command.
become() {
  if [[ -n ${CAEM_DRY_RUN:-} ]]; then quoted "$@"; else exec "$@"; fi
}

# Installs the checkout with the extras in $1, unless that has been done.
make_environment() {
  local extras=${CAEM_EXTRAS:-} python=${PYTHON:-python3} stamp
  extras+=${1:+${extras:+,}$1}
  stamp=$venv/.caem-$({ echo "$root $extras"; cat "$root/pyproject.toml" "$root/requirements.txt"; } | cksum | tr ' ' -)
  [[ -n ${CAEM_DRY_RUN:-} || -e $stamp ]] && return
  if ! "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))'; then
    echo "caem-jax needs Python 3.11 to 3.13. Name one with PYTHON=/path/to/python." >&2
    exit 2
  fi
  echo "Installing caem-jax into $venv" >&2
  [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
  "$venv/bin/pip" install --quiet --constraint "$root/requirements.txt" --editable "$root${extras:+[$extras]}" >&2
  touch "$stamp"
}
