#!/bin/sh
# usage: install.sh FOLDER [CONSTRAINTS]
# Makes FOLDER a Python environment with vLLM, vllm-router and NIXL, and downloads the demo's model.
# It does nothing if that has been done. CONSTRAINTS pins their versions.
set -eu
env=$1
here=$(cd "$(dirname "$0")" && pwd)
constraints=${2:-$here/constraints.txt}
python=${PYTHON:-python3}

# vLLM imports these only where there is a GPU, and they are several gigabytes.
left_out="fastsafetensors flashinfer-python humming-kernels instanttensor nvidia-cudnn-frontend nvidia-cutlass-dsl
PyNvVideoCodec quack-kernels tilelang tokenspeed-mla torchaudio torchcodec"
if nvidia-smi >/dev/null 2>&1; then left_out=; fi

stamp="$(cat "$0" "$constraints" | cksum) $left_out"
[ "$(cat "$env/.installed" 2>/dev/null)" = "$stamp" ] && exit 0

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
	{ echo "vLLM needs Python 3.11 or later: name one with PYTHON=" >&2; exit 1; }
echo "installing $(grep '^vllm==' "$constraints") into $env"
"$python" -m venv "$env"
"$env/bin/pip" install --quiet uv==0.13.15
printf '%s\n' $left_out >"$env/left-out.txt"
"$env/bin/uv" pip install --quiet --python "$env/bin/python" --constraints "$constraints" --excludes "$env/left-out.txt" \
	vllm vllm-router nixl
HF_HUB_DISABLE_TELEMETRY=1 "$env/bin/hf" download --quiet distilbert/distilgpt2 \
	--include '*.json' --include '*.txt' --include model.safetensors >/dev/null
echo "$stamp" >"$env/.installed"
