#!/usr/bin/env bash
# Serves a model from a prefill server and a decode server, behind a proxy on 127.0.0.1:8000.
set -eu
[ $# -ge 1 ] || { echo "usage: $0 MODEL [arguments for both vllm servers]" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)

# Use this checkout's programs and package.
export PATH=$here/../../bin:$PATH
export PYTHONPATH=$here/../../python${PYTHONPATH:+:$PYTHONPATH}

connector() { # role, port of its first sidecar
	cat <<-JSON
		{"kv_connector": "KvhaulConnector", "kv_connector_module_path": "kvhaul.vllm", "kv_role": "$1",
		 "kv_connector_extra_config": {"listen": "127.0.0.1:$2", "transports": ["shm", "tcp"]}}
	JSON
}

trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
CUDA_VISIBLE_DEVICES=${PREFILL_GPUS:-0} vllm serve "$@" --host 127.0.0.1 --port 8100 \
	--kv-transfer-config "$(connector kv_producer 5600)" &
CUDA_VISIBLE_DEVICES=${DECODE_GPUS:-1} vllm serve "$@" --host 127.0.0.1 --port 8200 \
	--kv-transfer-config "$(connector kv_consumer 5700)" &
python3 "$here/proxy.py" --port 8000 --prefill 127.0.0.1:8100 --decode 127.0.0.1:8200 &
wait -n
