#!/bin/sh
# Runs the tests of this folder with the vLLM in the folder $1. Further arguments go to unittest.
# They get a network of their own with loopback alone, since vLLM would otherwise call out.
set -eu
env=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."
[ "$(id -u)" = 0 ] || as_root=--map-root-user
PATH=$env/bin:$PATH KVHAUL_TEST_NETWORK=private exec unshare ${as_root:-} --net \
	python -m unittest --verbose "$@" tests.real_vllm.test_servers
