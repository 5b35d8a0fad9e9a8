#!/bin/sh
# usage: demo.sh FOLDER
# Installs this checkout's package into the environment that install.sh made in FOLDER, and runs demo.py there.
set -eu
env=$(realpath "$1")
here=$(cd "$(dirname "$0")" && pwd)
"$env/bin/pip" install --quiet --disable-pip-version-check --force-reinstall "$here/../../python"

unset PYTHONDONTWRITEBYTECODE # vLLM takes four times as long to import without it.
export PATH="$env/bin:$here/../../bin:$PATH"
# Where the system allows it, the servers get a network with loopback alone, so that nothing can call out.
[ "$(id -u)" = 0 ] || as_root=--map-root-user
if unshare ${as_root:-} --net ip link set lo up 2>/dev/null; then
	exec unshare ${as_root:-} --net sh -c 'ip link set lo up && exec python "$0"' "$here/demo.py"
fi
exec python "$here/demo.py"
