#!/bin/sh
# Installs vLLM 0.10.2 and a CPU torch from conda-forge into the folder $1, unless that has been done.
set -eu
env=$1
here=$(dirname "$0")
stamp=$(cat "$0" "$here/packages.txt" | cksum)
[ "$(cat "$env/.installed" 2>/dev/null)" = "$stamp" ] && exit 0

[ "$(uname -m)" = x86_64 ] || { echo "conda-forge has vLLM for x86_64 only" >&2; exit 1; }
command -v micromamba >/dev/null || { echo "installing vLLM needs micromamba on PATH" >&2; exit 1; }
echo "installing vLLM into $env"
micromamba create --yes --quiet --prefix "$env" --override-channels --channel conda-forge --file "$here/packages.txt"
# The only build is for CUDA. Naming it by its address leaves its dependencies out.
url=$(micromamba search --json --override-channels --channel conda-forge 'vllm=0.10.2=*py311*' |
	"$env/bin/python" -c 'import json, sys; print(json.load(sys.stdin)["result"]["pkgs"][0]["url"])')
micromamba install --yes --quiet --prefix "$env" "$url"
echo "$stamp" >"$env/.installed"
