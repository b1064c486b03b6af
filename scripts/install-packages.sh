#!/bin/bash
# install-packages.sh JOB: installs the Debian or Ubuntu packages that are missing for that job, and
# prints their names. Of build, simulate, test and ci, each needs what the one before it does.
# `roots` is what `./run on` needs of the host, and `arm64` what it needs in that root.
set -euo pipefail
shopt -s extglob
cd "$(dirname "$0")/packages"

names() { sed 's/#.*//' "$@" | tr -s '[:space:]' '\n' | sed '/^$/d'; }
libraries() { names ./*.txt | grep '^lib.*-dev$'; }

# Those that this release has, built on its DPDK. Their services would take over the host's network,
# so they are installed only where policy starts none, as in the roots of `./run on`.
daemons() {
  local name policy=0
  /usr/sbin/policy-rc.d ibpmd start &>/dev/null || policy=$?
  ((policy == 101)) || return 0
  for name in $(names on/daemons.txt); do
    if [[ $(apt-cache depends "$name" 2>/dev/null) == *librte-eal* ]]; then echo "$name"; fi
  done
}

wanted() {
  case $1 in
    build) names build.txt && libraries ;;
    simulate) wanted build && names simulate.txt ;;
    test) names ./!(ci).txt && daemons ;;
    ci) names ./*.txt on/host.txt ;;
    roots) names on/host.txt ;;
    arm64) names on/arm64.txt && libraries | sed 's/$/:arm64/' ;;
  esac
  if [[ ${CXX:-} =~ (^|\ )clang\+\+$ ]]; then echo clang; fi
}

# With what they provide, because a package that was renamed provides its old name.
installed() {
  # shellcheck disable=SC2016  # dpkg-query expands these.
  dpkg-query -W -f '${db:Status-Status} ${Package}, ${Package}:${Architecture}, ${Provides}\n' |
    sed -n 's/^installed //p' | tr , '\n' | awk '{ print $1 }'
}

find_missing() { mapfile -t missing < <(comm -23 <(wanted "$job" | sort -u) <(installed | sort -u)); }

# Debian's package starts a subnet manager on every InfiniBand port, at once and at each boot, and
# that could take over a real fabric. The simulator needs only the program.
disable_opensm_service() {
  printf '%s\n' "# Set by ibpmd's ./run. ALL starts a subnet manager on this host's adapters." \
    PORTS=NONE | "${as_root[@]}" tee -a /etc/default/opensm >/dev/null
  echo "OpenSM's service is turned off in /etc/default/opensm." >&2
}

job=${1:-}
if [[ ! $job =~ ^(build|simulate|test|ci|roots|arm64)$ ]]; then
  echo "usage: install-packages.sh build|simulate|test|ci|roots|arm64" >&2
  exit 2
fi
if ! command -v apt-get >/dev/null; then
  echo "Without apt, nothing is installed for you. docs/install.md lists what ibpmd needs." >&2
  echo "Debian's names for it are: $(wanted "$job" | sort -u | xargs)" >&2
  exit 0
fi

find_missing
((${#missing[@]})) || exit 0
has_opensm=false
[[ " ${missing[*]} " =~ \ opensm[\ :] ]] && has_opensm=true

as_root=()
if ((EUID != 0)); then
  as_root=(sudo)
  [[ -t 0 ]] || as_root+=(--non-interactive)
  if ! "${as_root[@]}" true 2>/dev/null; then
    echo "These packages are missing, and sudo is not available: ${missing[*]}" >&2
    echo "Run this as root, then try again: ${PWD%/*}/install-packages.sh $job" >&2
    exit 1
  fi
fi

apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300
  -o DPkg::Options::=--force-confold)
"${apt[@]}" update >&2 || true # One unreachable archive is harmless if another has the packages.
find_missing                  # A new root knows of the daemons only now.
echo "Installing ${missing[*]}" >&2
if $has_opensm; then disable_opensm_service; fi
if ! log=$("${apt[@]}" install -y --no-install-recommends "${missing[@]}" 2>&1 </dev/null); then
  echo "$log" >&2
  echo "apt-get could not install them. The lists are in $PWD." >&2
  exit 1
fi
echo "${missing[*]}"
