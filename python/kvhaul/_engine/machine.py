"""What a worker knows of its machine's GPU and RDMA devices."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SYSFS = Path("/sys")


def pci_address(device: Any) -> str:
    """Returns the PCI address of a torch device, or "" if it is no GPU."""
    if device.type != "cuda":
        return ""
    import torch

    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def rdma_devices() -> list[str]:
    """Returns the names of those that have an active port."""
    active = set()
    for state in SYSFS.glob("class/infiniband/*/ports/*/state"):
        with contextlib.suppress(OSError):
            if state.read_text().split()[-1:] == ["ACTIVE"]:
                active.add(state.parents[2].name)
    return sorted(active)


class RdmaWatch:
    """Says once if a machine that has RDMA uses tcp: at start if that is plain, or else at the first pull."""

    def __init__(self, status: Mapping[str, Any], log: logging.Logger) -> None:
        is_local = status["address"].startswith(("127.", "[::1]"))
        self._devices, self._log, self._has_warned = [] if is_local else rdma_devices(), log, False
        ready = [each["name"] for each in status["transports"] if each["state"] == "ready"]
        if self._devices and [name for name in ready if name != "shm"][:1] == ["tcp"]:
            listed = {each["name"]: each for each in status["transports"]}
            if "nixl" in listed and "nixl" not in ready:
                self._warn(f"nixl has not started: {listed['nixl']['detail']}")
            else:
                self._warn("install nixl, and list it before tcp in `transports`")

    def is_bypassed(self, transport: str) -> bool:
        """Takes the transport of a pull that has ended."""
        if not self._devices or transport != "tcp":
            return False
        if not self._has_warned:
            self._warn("`kvhaul status` says why nixl was passed over")
        return True

    def _warn(self, advice: str) -> None:
        self._has_warned = True
        self._log.warning(
            "this machine has the RDMA devices %s, but kvhaul uses tcp: %s", ", ".join(self._devices), advice
        )
