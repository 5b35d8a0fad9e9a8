#!/usr/bin/env bash
# Uses what `make dist` built, as someone would who has neither Go nor this checkout on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
root=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

(cd "$root/dist" && sha256sum --quiet --check SHA256SUMS)
tar -xf "$root"/dist/*_linux_"$(${GO:-go} env GOHOSTARCH)".tar.gz --strip-components=1
env -i bin/kvhaul demo >/dev/null
echo "ok: the archive runs the demo"

# The manual's example moves a request between two sidecars.
awk '/^```/ { inside = !inside && $0 == "```python" && !seen++; next } inside' "$root/docs/python.md" >example.py
arrives() { [ "$(env -i "$@" example.py)" = "True shm b'hello'" ]; }

"$python" -m venv wheel
wheel/bin/pip install --quiet --disable-pip-version-check --no-index --find-links "$root/dist" kvhaul
arrives wheel/bin/python
[ "$(env -i wheel/bin/kvhaul version)" = "$(bin/kvhaul version)" ]
echo "ok: the wheel needs nothing else"

"$python" -m venv source
source/bin/pip install --quiet --disable-pip-version-check "git+file://$root#subdirectory=python"
if arrives source/bin/python 2>/dev/null; then
  echo "the package from git ran with no kvhaul on PATH" >&2
  exit 1
fi
arrives PATH="$work/bin" source/bin/python
echo "ok: the package from git runs with the archive's programs"
