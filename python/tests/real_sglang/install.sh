#!/bin/sh
# usage: install.sh VERSION FOLDER
# Installs SGLang so that it runs on a CPU, with its router and Mooncake, unless that has been done.
set -eu
version=$1 env=$2
# The version of `make test-sglang` has all its packages pinned, and any other has only itself.
mkdir -p "$env"
echo "sglang==$version" >"$env/unpinned.txt"
constraints=$(grep -lFx "sglang==$version" "$(dirname "$0")/constraints.txt" "$env/unpinned.txt" | head -n 1)
python=${PYTHON:-python3}

# SGLang imports these only on a GPU, or for models that the tests do not run.
left_out="cuda-python flashinfer-python humming-kernels modelscope nvidia-cutlass-dsl nvidia-mathdx nvshmem4py-cu13
py-spy quack-kernels sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla sglang-kernel tilelang
tml-renderers torch-memory-saver torchaudio torchcodec"

stamp=$(cat "$0" "$constraints" | cksum)
[ "$(cat "$env/.installed" 2>/dev/null)" = "$stamp" ] && exit 0

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
	{ echo "these tests need Python 3.11 or later: name one with PYTHON=" >&2; exit 1; }
echo "installing $(grep '^sglang==' "$constraints") into $env"
"$python" -m venv "$env"
"$env/bin/pip" install --quiet uv==0.13.15
printf '%s\n' $left_out >"$env/left-out.txt"
"$env/bin/uv" pip install --quiet --python "$env/bin/python" --constraints "$constraints" --excludes "$env/left-out.txt" \
	sglang sglang-router mooncake-transfer-engine-non-cuda
HF_HUB_DISABLE_TELEMETRY=1 "$env/bin/hf" download --quiet HuggingFaceTB/SmolLM2-135M-Instruct \
	--include '*.json' --include '*.txt' --include model.safetensors >/dev/null
echo "$stamp" >"$env/.installed"
