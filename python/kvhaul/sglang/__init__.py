"""The kvhaul backend for SGLang. Choose it with `--disaggregation-transfer-backend kvhaul`.

SGLang finds it through an entry point, so there is nothing here to import.
"""
