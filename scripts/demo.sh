#!/bin/bash
# Two stock dpdk-testpmd processes bounce UDP packets over a simulated InfiniBand subnet.
# It needs ibpmd-sim in PATH, and librte_net_ib.so where the dynamic loader looks.
set -euo pipefail

work=$(mktemp -d)
export IBPMD_SIM_DIR=$work/sim RUNTIME_DIRECTORY=$work
cpus=$(sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status)
declare -A pid keyboard

clean_up() {
  local host
  for host in "${!pid[@]}"; do kill -KILL "${pid[$host]}" 2>/dev/null || true; done
  wait 2>/dev/null
  ibpmd-sim down >/dev/null 2>&1 || true
  rm -rf "$work"
}
trap clean_up EXIT

fail() {
  echo "The demo failed: $1" >&2
  tail -n 20 "$work"/*.log >&2
  exit 1
}

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

# wait_for HOST PATTERN: prints the first line of that testpmd's output that matches.
wait_for() {
  local deadline=$((SECONDS + 60))
  until grep -a -m 1 -oE "$2" "$work/$1.log"; do
    kill -0 "${pid[$1]}" 2>/dev/null || fail "dpdk-testpmd on $1 has ended"
    ((SECONDS < deadline)) || fail "dpdk-testpmd on $1 never printed '$2'"
    sleep 0.05
  done
}

# start_testpmd HOST ADDRESS PEER
start_testpmd() {
  local descriptor device=net_ib0,ip=$2/24,path=direct
  local eal=(--no-pci --no-huge -m 128 --file-prefix "$1" --lcores "(0,1)@($cpus)"
    --log-level pmd.net.ib:info)
  local app=(-i --forward-mode 5tswap "--tx-ip=$2,$3" --total-num-mbufs 8192 --no-mlockall)
  printf '\n$ ibpmd-sim exec %s -- dpdk-testpmd %s \\\n      %s \\\n      %s \\\n      -- %s\n' "$1" \
    "${eal[*]:0:6}" "--lcores '${eal[7]}' ${eal[*]:8}" "-d librte_net_ib.so --vdev $device" "${app[*]}"
  mkfifo "$work/$1.keys"
  : >"$work/$1.log"
  ibpmd-sim exec "$1" -- stdbuf -oL dpdk-testpmd "${eal[@]}" -d librte_net_ib.so --vdev "$device" \
    -- "${app[@]}" <"$work/$1.keys" >>"$work/$1.log" 2>&1 &
  pid[$1]=$!
  exec {descriptor}>"$work/$1.keys"
  keyboard[$1]=$descriptor
  wait_for "$1" '^Done$' >/dev/null
  wait_for "$1" 'net_ib0: .*direct.*'
  wait_for "$1" 'net_ib0: joined.*'
}

type_at() {
  echo "$1 testpmd> $2"
  echo "$2" >&"${keyboard[$1]}"
}

stop_forwarding() {
  local received sent
  type_at "$1" stop
  wait_for "$1" '^Done\.' >/dev/null
  received=$(wait_for "$1" 'RX-packets: [0-9]+')
  sent=$(wait_for "$1" 'TX-packets: [0-9]+')
  echo "  $received  $sent"
  [[ $received != *' 0' ]] || fail "$1 received nothing"
}

show ibpmd-sim up
start_testpmd h1 10.0.0.1 10.0.0.2
start_testpmd h2 10.0.0.2 10.0.0.1
show ibpmd-sim status

printf '\n# h1 sends 32 packets, and for two seconds each side sends back what it receives.\n'
type_at h2 start
type_at h1 'start tx_first'
wait_for h1 'net_ib0: neighbour 10\.0\.0\.2.*'
sleep 2
stop_forwarding h1
stop_forwarding h2

for host in h1 h2; do
  echo quit >&"${keyboard[$host]}"
  wait "${pid[$host]}" || fail "dpdk-testpmd on $host did not exit cleanly"
  unset "pid[$host]"
done
show ibpmd-sim down
