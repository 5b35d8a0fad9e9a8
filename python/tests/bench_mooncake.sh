#!/bin/sh
# usage: bench_mooncake.sh FOLDER
# Installs Mooncake's transfer engine there, unless that has been done, and times it.
set -eu
env=$1
cd "$(dirname "$0")/.."

if [ ! -e "$env/.installed" ]; then
	# Only the wheel for CUDA has the shm transport. It loads with the stub of CUDA's driver.
	micromamba create --yes --quiet --prefix "$env" --override-channels --channel conda-forge \
		python=3.11 pip rdma-core libcurl libnuma 'cuda-cudart=12.9' 'cuda-driver-dev_linux-64=12.9' >&2
	"$env/bin/pip" install --quiet --no-deps mooncake-transfer-engine==0.3.14 >&2
	ln -sf ../targets/x86_64-linux/lib/stubs/libcuda.so "$env/lib/libcuda.so.1"
	touch "$env/.installed"
fi
PATH="$env/bin:$PATH" LD_LIBRARY_PATH="$env/lib" exec tests/isolated.sh python -m tests.bench_mooncake
