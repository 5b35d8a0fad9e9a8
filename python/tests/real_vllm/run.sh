#!/bin/sh
# Runs the tests of this folder with the vLLM in the folder $1. Further arguments go to unittest.
# They get a network of their own with loopback alone, since vLLM would otherwise call out. Their
# processes and /dev/shm are private too, so that killed servers leave nothing on the machine.
set -eu
env=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."
[ "$(id -u)" = 0 ] || as_root=--map-root-user
PATH=$env/bin:$PATH KVHAUL_TEST_NETWORK=private exec unshare ${as_root:-} --net --pid --mount-proc --kill-child \
	sh -c 'mount -t tmpfs tmpfs /dev/shm && python -m unittest --verbose "$@"; exit $?' \
	sh "$@" tests.real_vllm.test_servers
