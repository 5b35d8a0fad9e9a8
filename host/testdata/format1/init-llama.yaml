# The config of one host, which serves one tensor-parallel rank.
# `kvhaul doctor` checks it on this machine, and `kvhaul reload` applies changes to a running host.
# A key that is commented out shows its default or an example.

# name: decode-0                  # for logs and peers' errors; the default is the machine's name
socket: kvhaul.sock               # where the engine finds the API
listen: 127.0.0.1:5600            # where peers find this host; port 0 picks a free one
# metrics: 127.0.0.1:9600         # /metrics, /healthz and /readyz

# To reach other machines, listen on an address that they can dial, and give every host the same secret.
# advertise: 10.0.0.5             # the address in tickets; needed if listen is a wildcard
# secret_file: /etc/kvhaul/secret # from `openssl rand -hex 32`; or set KVHAUL_SECRET
# other_secret_files: []          # accepted too, during a rotation
# allowed_networks: [10.0.0.0/8]  # where tickets may point; the default is anywhere

cache:
  # Producer and consumer must agree on these. Layers and kv_heads are the whole model's.
  model: "meta-llama/Llama-3.1-8B"
  dtype: "bfloat16"
  layers: 32
  kv_heads: 8
  head_size: 128
  mla: false
  # format: ""                    # anything else to agree on, such as a revision

  # These may differ between them. Now: 16384 tokens, in 2 GiB that is allocated at start.
  blocks: 1024
  block_size: 16
  tp_size: 1
  tp_rank: 0
  # order: [layer, kv, block, token, head]

# A pull takes the first that both hosts have and that connects.
transports:
  - name: shm                     # within one machine
  # - name: nixl                  # RDMA
  #   optional: true              # start even if it cannot
  - name: tcp

# timeouts: {start: 10s, pull: 30s, hold: 10m, stall: 5s, lease: 30s, drain: 10s}
# attempts: 1                     # above 1, a read that fails is run again
# checksum: false                 # true compares both sides' CRC-32C before a pull ends ok
# log: {level: info, format: text}
