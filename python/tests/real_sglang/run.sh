#!/bin/sh
# usage: run.sh FOLDER [arguments of unittest | --bench [its arguments] | --soak MINUTES]
# Runs the tests that need SGLang, on a CPU, with what install.sh put in FOLDER.
set -eu
env=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."

# SGLang finds the backend by the entry point of the installed package. That is built from a copy,
# because setuptools leaves its work in the source folder.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r kvhaul pyproject.toml "$work"
"$env/bin/pip" install --quiet --disable-pip-version-check --no-index --no-build-isolation --target "$work/installed" "$work"

unset PYTHONDONTWRITEBYTECODE KVHAUL_CONFIG
export PATH="$env/bin:$PWD/../bin:$PATH" PYTHONPATH="$work/installed:$PWD:$PWD/tests/real_sglang/cpu"
export SGLANG_USE_CPU_ENGINE=1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
export CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 SGLANG_CPU_OMP_THREADS_BIND='0|0|0|0'
export SGLANG_NCCL_SO_PATH=none # With torch's NCCL found, tensor parallelism would ask for a GPU.

if [ "${1:-}" = --bench ]; then
	shift
	set -- tests.real_sglang.bench "$@"
elif [ "${1:-}" = --soak ]; then
	export KVHAUL_SOAK_MINUTES="$2"
	set -- unittest tests.real_sglang.soak
else
	set -- unittest --verbose --buffer "$@" tests.test_sglang_parts $(ls tests/real_sglang/test_*.py | sed 's/\.py$//; s,/,.,g')
fi
tests/isolated.sh python -m "$@"
