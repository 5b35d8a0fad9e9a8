#!/bin/sh
# usage: run.sh VERSION FOLDER [arguments of unittest | --bench [its arguments] | --soak MINUTES]
# Runs the tests that need vLLM or torch, on a CPU, with the vLLM that install.sh put in FOLDER.
set -eu
version=$1 env=$(realpath "$2")
shift 2
cd "$(dirname "$0")/../.."

unset PYTHONDONTWRITEBYTECODE # vLLM takes four times as long to import without it.
export PATH="$env/bin:$PWD/../bin:$PATH" PYTHONPATH="$PWD"
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
export CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind TRITON_INTERPRET=1
case $version in
0.31.* | 0.32.*) export VLLM_TARGET_DEVICE=cpu ;;
*) PYTHONPATH=$PYTHONPATH:$PWD/../examples/vllm/cpu ;;
esac

modules="tests.test_staging tests.test_copier tests.test_transfers tests.test_simulated tests.test_origin"
modules="$modules $(ls tests/real_vllm/test_*.py | sed 's/\.py$//; s,/,.,g')"
if [ "${1:-}" = --bench ]; then
	shift
	set -- tests.real_vllm.bench "$@"
elif [ "${1:-}" = --soak ]; then
	export KVHAUL_SOAK_MINUTES="$2"
	set -- unittest tests.real_vllm.soak
else
	set -- unittest --verbose --buffer "$@" $modules
fi
exec tests/isolated.sh python -m "$@"
