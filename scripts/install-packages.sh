#!/bin/bash
# install-packages.sh build|simulate|test|ci: installs the Debian packages that are missing for that
# job, and prints their names. Each job needs what the one before it does.
set -euo pipefail
cd "$(dirname "$0")/packages"

names() { sed 's/#.*//' "$@" | tr -s '[:space:]' '\n' | sed '/^$/d'; }

wanted() {
  local list
  for list in *.txt; do
    case $1:$list in
      ci:* | *:build.txt | simulate:simulate.txt) names "$list" ;;
      *:ci.txt) ;;
      test:*) names "$list" ;;
      *) names "$list" | sed -n '/^lib.*-dev$/p' ;;
    esac
  done | sort -u
}

job=${1:-}
if [[ ! $job =~ ^(build|simulate|test|ci)$ ]]; then
  echo "usage: install-packages.sh build|simulate|test|ci" >&2
  exit 2
fi
if ! command -v apt-get >/dev/null; then
  echo "This is not Debian, so nothing is installed. Its names for what is needed:" >&2
  wanted "$job" | xargs >&2
  exit 0
fi

# shellcheck disable=SC2016  # dpkg-query expands these.
installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | sort -u)
mapfile -t missing < <(comm -23 <(wanted "$job") <(echo "$installed"))
((${#missing[@]})) || exit 0

as_root=()
if ((EUID != 0)); then
  as_root=(sudo)
  [[ -t 0 ]] || as_root+=(--non-interactive)
  if ! "${as_root[@]}" true 2>/dev/null; then
    echo "Packages are missing, and sudo is not available. Run this as root, then try again:" >&2
    echo "  apt-get install --no-install-recommends ${missing[*]}" >&2
    exit 1
  fi
fi

echo "Installing ${missing[*]}" >&2
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
# Debian's opensm package starts its service, which would compete to manage a real fabric.
if [[ " ${missing[*]} " == *" opensm "* && -d /sys/class/infiniband ]] &&
  [[ -n $(ls /sys/class/infiniband) ]]; then
  echo "This host has an RDMA adapter, and installing opensm would start a subnet manager on it." >&2
  echo "Install it yourself with its service masked, then try again:" >&2
  echo "  systemctl mask opensm && apt-get install --no-install-recommends opensm" >&2
  exit 1
fi
"${apt[@]}" update >&2 || true # One unreachable archive is harmless if another has the packages.
if ! log=$("${apt[@]}" install -y --no-install-recommends "${missing[@]}" 2>&1 </dev/null); then
  echo "$log" >&2
  echo "apt-get could not install them. The names are those of Debian 12." >&2
  exit 1
fi
echo "${missing[*]}"
