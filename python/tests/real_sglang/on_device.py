"""Moves a real server's cache to the simulated device. Its CPU kernels go on using the same memory."""

import torch

from kvhaul.sglang import _buffers


def move_cache():
    read = _buffers.read

    def read_and_move(*arguments):
        from tests import simulated  # Only now, or SGLang would take it for the server's device.

        moved, buffers = {}, []
        for buffer in read(*arguments):
            storage, rows = buffer.rows.untyped_storage(), buffer.rows
            if storage.data_ptr() not in moved:
                whole = torch.empty(0, dtype=torch.uint8).set_(storage).to(simulated.DEVICE)
                storage._swap_data_ptr_(simulated.bytes_of(whole).untyped_storage())
                moved[storage.data_ptr()] = whole
            whole = moved[storage.data_ptr()]
            buffers.append(
                buffer._replace(rows=whole.as_strided(rows.shape, rows.stride(), rows.storage_offset()))
            )
        return buffers

    _buffers.read = read_and_move
