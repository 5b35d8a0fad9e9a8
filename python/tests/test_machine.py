"""What a worker says of its machine's RDMA devices, on a made-up sysfs."""

import logging
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from kvhaul._engine import machine


class Rdma(unittest.TestCase):
    def watch(self, state, *transports, address="10.0.0.5:5600"):
        """A transport whose name ends in ! has not started."""
        self.log = mock.Mock(logging.Logger)
        listed = [
            {"name": name.rstrip("!"), "state": "down" if "!" in name else "ready", "detail": "no library"}
            for name in transports
        ]
        with tempfile.TemporaryDirectory() as root, mock.patch.object(machine, "SYSFS", Path(root)):
            (port := Path(root, "class/infiniband/mlx5_0/ports/1")).mkdir(parents=True)
            (port / "state").write_text(f"{state}\n")
            return machine.RdmaWatch({"address": address, "transports": listed}, self.log)

    def warnings(self):
        return [call.args[0] % call.args[1:] for call in self.log.warning.call_args_list]

    def test_a_server_that_will_use_tcp_says_so_at_start_and_only_then(self):
        for transports, advice in ((("shm", "tcp"), "install nixl"), (("nixl!", "tcp"), "no library")):
            self.assertTrue(self.watch("4: ACTIVE", *transports).is_bypassed("tcp"))
            (warning,) = self.warnings()
            self.assertRegex(warning, f"mlx5_0, but kvhaul uses tcp: .*{advice}")

    def test_one_that_falls_back_says_so_at_the_first_pull(self):
        watch = self.watch("4: ACTIVE", "shm", "nixl", "tcp")
        self.assertFalse(watch.is_bypassed("nixl") or watch.is_bypassed("shm") or self.warnings())
        self.assertTrue(watch.is_bypassed("tcp") and watch.is_bypassed("tcp"))
        self.assertEqual(len(self.warnings()), 1)

    def test_nothing_is_said_with_no_active_port_or_on_loopback(self):
        for state, address in (("1: DOWN", "10.0.0.5:5600"), ("4: ACTIVE", "127.0.0.1:5600")):
            self.assertFalse(self.watch(state, "tcp", address=address).is_bypassed("tcp") or self.warnings())
