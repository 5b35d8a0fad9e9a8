"""The first token, and what comes with it, such as its log probabilities."""

from __future__ import annotations

from typing import Any

import torch

# After the fields comes a byte of our own, padded so that a row can still be copied in wide elements.
_TRAILER_BYTES = 16
# What a draft model begins with.
_DRAFT_FIELDS = ("output_topk_p", "output_topk_index", "output_hidden_states")


class Rows:
    """Packs a request's rows of some of SGLang's buffers, which may lie on the device, into host memory."""

    def __init__(self, buffers: Any, pointers: list[int], of_draft: bool) -> None:
        listed = {name: field for name, field in vars(buffers).items() if isinstance(field, torch.Tensor)}
        by_pointer = {field.data_ptr(): name for name, field in listed.items()}
        names = [
            name for name in map(by_pointer.__getitem__, pointers) if (name in _DRAFT_FIELDS) == of_draft
        ]
        self._fields = [listed[name].flatten(1).view(torch.uint8) for name in names]
        self._widths = [field.shape[1] for field in self._fields]
        self.packed = torch.zeros(
            len(self._fields[0]), sum(self._widths) + _TRAILER_BYTES, dtype=torch.uint8, device="cpu"
        )
        self.format = " ".join(
            f"{listed[name].dtype}{list(listed[name].shape[1:])}" for name in names
        ).replace("torch.", "")

    def pack(self, row: int, flag: bool) -> None:
        self.packed[row, :-_TRAILER_BYTES] = torch.cat([field[row] for field in self._fields])
        self.packed[row, -_TRAILER_BYTES:] = flag

    def unpack(self, row: int) -> bool:
        """Returns the flag."""
        values = self.packed[row, :-_TRAILER_BYTES].to(self._fields[0].device)
        for field, part in zip(self._fields, values.split(self._widths)):
            field[row] = part
        return bool(self.packed[row, -1])
