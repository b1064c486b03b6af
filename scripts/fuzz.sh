#!/bin/bash
# Builds the libFuzzer targets test/*/fuzz_*.cpp under ASan and UBSan, and runs them one at a time.
#
#   scripts/fuzz.sh [-t SECONDS] [NAME...]
#
# Each runs until it has used SECONDS of CPU (default 600; 0 only builds). NAME is a file's name
# without fuzz_ and .cpp. Corpora, logs and findings stay in build/fuzz.
#
# A target in test/AREA is linked with lib/AREA, or with the files that it names in a line
# "// fuzz-sources: PATH...". A line "// fuzz-flags: FLAG..." adds compiler flags.
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=600
while getopts t: option; do
  case $option in
    t) seconds=$OPTARG ;;
    *) echo "usage: $0 [-t SECONDS] [NAME...]" >&2; exit 2 ;;
  esac
done
shift $((OPTIND - 1))
[[ $seconds =~ ^[0-9]+$ ]] || { echo "$0: -t takes whole seconds, not '$seconds'" >&2; exit 2; }
command -v clang++ >/dev/null ||
  { echo "$0: clang++ is missing: apt-get install clang libclang-rt-dev" >&2; exit 1; }

targets=()
for name in "$@"; do
  found=(test/*/"fuzz_$name.cpp")
  [[ -f ${found[0]} ]] || { echo "$0: no target '$name' among" test/*/fuzz_*.cpp >&2; exit 2; }
  targets+=("${found[0]}")
done
(($# > 0)) || targets=(test/*/fuzz_*.cpp)

out=build/fuzz
mkdir -p "$out"
read -ra libraries <<<"$(pkg-config --libs fmt libibumad)"
compiler=(clang++ -std=c++20 -O1 -g1 -Iinclude -Itest -I. -pthread -D_GLIBCXX_ASSERTIONS
  '-fsanitize=fuzzer,address,undefined' -fno-sanitize-recover=all)
if command -v ccache >/dev/null; then compiler=(ccache "${compiler[@]}"); fi

build() {
  local source=$1 program=$2 area files flags
  area=$(basename "$(dirname "$source")")
  read -ra files <<<"$(sed -n 's|^// fuzz-sources:||p' "$source" | xargs)"
  read -ra flags <<<"$(sed -n 's|^// fuzz-flags:||p' "$source" | xargs)"
  ((${#files[@]} > 0)) || mapfile -t files < <(find "lib/$area" -name '*.cpp' | sort)
  printf '#include "%s"\n' "${files[@]}" >"$out/$area.cpp"
  "${compiler[@]}" "${flags[@]}" -w -c "$out/$area.cpp" -o "$out/$area.o"
  "${compiler[@]}" "${flags[@]}" -c "$source" -o "$program.o"
  "${compiler[@]}" "$program.o" "$out/$area.o" -o "$program" "${flags[@]}" "${libraries[@]}"
}

# libFuzzer's own limit is in wall time, which on a busy machine buys much less. So run it in
# rounds, over one corpus, and add up the CPU time.
fuzz() {
  local program=$1 used_ms=0 runs=0 user system round TIMEFORMAT='%3U %3S'
  mkdir -p "$program.corpus"
  while ((used_ms < seconds * 1000)); do
    ((runs == 0)) || echo "$(basename "$program"): so far $runs executions, $((used_ms / 1000)) s of CPU"
    round=$(((seconds * 1000 - used_ms + 999) / 1000))
    ((round > 30)) || round=$((seconds < 30 ? seconds : 30)) # Reading the corpus takes a while.
    if ! { time "$program" "$program.corpus" -max_total_time="$round" -max_len=1024 -len_control=5 \
      -timeout=120 -artifact_prefix="$program." -print_final_stats=1 &>"$program.log"; } 2>"$program.time"; then
      tail -n 60 "$program.log"
      echo "$(basename "$program"): FAILED; the log is $program.log" >&2
      return 1
    fi
    read -r user system <"$program.time"
    used_ms=$((used_ms + 10#${user//[.,]/} + 10#${system//[.,]/}))
    runs=$((runs + $(sed -n 's/^stat::number_of_executed_units: *//p' "$program.log")))
  done
  echo "$(basename "$program"): no finding in $runs executions, $((used_ms / 1000)) s of CPU"
}

status=0
for source in "${targets[@]}"; do
  program=$out/$(basename "$source" .cpp)
  build "$source" "$program"
  fuzz "$program" || status=1
done
exit $status
