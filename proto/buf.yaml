version: v2
lint:
  use: [BASIC]
