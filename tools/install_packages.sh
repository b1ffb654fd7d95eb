#!/usr/bin/env bash
# Installs whichever of the named Debian packages are missing.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian, so install these yourself if the build misses them: $*" >&2
  exit 0
fi
missing=()
for package in "$@"; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

echo "Installing system packages: ${missing[*]}" >&2
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
  "${missing[@]}" >/dev/null
