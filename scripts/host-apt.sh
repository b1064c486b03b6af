# shellcheck shell=bash
# What a root of another release takes from the host's apt.

# The archive that the host has Debian itself from. Nothing, on another system.
host_mirror() {
  # shellcheck disable=SC2016  # apt expands this.
  apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' 2>/dev/null |
    head -n 1
}

host_release() {
  (source /etc/os-release && [[ $ID == debian ]] && echo "$VERSION_CODENAME") || echo stable
}

# How the host reaches its archives: proxies, retries, and checks of dates.
host_apt_options() {
  apt-config dump --no-empty Acquire |
    grep -E '^Acquire::(https?::|Check-|Retries|Force|Max-|Min-)' || echo 'Acquire::Retries "3";'
}
