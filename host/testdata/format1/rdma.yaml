# An MLA model over RDMA, with TCP to fall back on. This has not been run on RDMA hardware.
listen: 10.0.0.5:5600
secret_file: /etc/kvhaul/secret

cache:
  model: deepseek-ai/DeepSeek-V3
  dtype: bfloat16
  layers: 61
  mla: true
  kv_heads: 1
  head_size: 576
  blocks: 4096
  block_size: 64

transports:
  - name: nixl
    optional: true
    options:
      require_rdma: true
  - name: tcp

attempts: 2 # a read that fails over nixl is run again over tcp
timeouts:
  pull: 1m
