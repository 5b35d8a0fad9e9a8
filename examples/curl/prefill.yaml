name: prefill
listen: 127.0.0.1:0
socket: prefill.sock
cache:
  model: toy
  dtype: uint8
  layers: 2
  kv_heads: 2
  head_size: 32
  blocks: 8
  order: [block, layer, kv, token, head] # so that each block is 4096 bytes in a row
