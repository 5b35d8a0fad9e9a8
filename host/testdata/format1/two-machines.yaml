# Rank 1 of four, on a machine whose peers reach it over TCP.
name: prefill-0-rank-1
listen: 0.0.0.0:5601
advertise: prefill-0.example.com
secret_file: /etc/kvhaul/secret
allowed_networks: [10.0.0.0/8]
socket: /run/kvhaul/1/kvhaul.sock
metrics: 0.0.0.0:9601
log: {format: json}

cache:
  model: meta-llama/Llama-3.1-70B
  dtype: bfloat16
  layers: 80
  kv_heads: 8
  head_size: 128
  blocks: 8192
  tp_size: 4
  tp_rank: 1

transports:
  - name: shm
  - name: tcp
    options:
      port: 5701 # fixed, so that a firewall can name it
