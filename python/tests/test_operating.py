"""Reloading, restarting a plugin, draining and listing requests, against real sidecars."""

import socket
import threading
import unittest

import kvhaul
from kvhaul._api import API
from kvhaul._socket import PatientSocket
from tests.support import PROGRAM, TIMEOUT, frozen, kill, plugin_pid, sidecar_pid, wait_for

CONFIG = {
    "listen": "127.0.0.1:0",
    "transports": ["tcp"],
    "timeouts": {"start": "60s", "stall": "60s", "pull": "60s"},
    "cache": {"model": "m", "dtype": "uint8", "layers": 1, "kv_heads": 1, "head_size": 4, "blocks": 4},
}


def socketpair():
    ours, theirs = socket.socketpair()
    return PatientSocket(fileno=ours.detach()), theirs


class Operating(unittest.TestCase):
    def setUp(self):
        self.producer = self.start({**CONFIG, "transports": ["tcp", "shm"]})
        self.consumer = self.start(CONFIG)

    def start(self, config):
        client = kvhaul.Client.start(config, program=PROGRAM, timeout=TIMEOUT)
        self.addCleanup(client.close)
        return client

    def begin(self, id):
        self.producer.arena().buffer[:4] = id.encode().ljust(4)[:4]
        ticket = self.producer.offer(id, self.producer.arena(), [0], 1)
        self.consumer.pull(id, [ticket], self.consumer.arena(), [0])

    def finish(self):
        (event,), (offer,) = self.consumer.events(TIMEOUT), self.producer.events(TIMEOUT)
        self.assertTrue(event.ok and offer.ok, event)
        self.assertEqual(bytes(self.consumer.arena().buffer[:4]), event.id.encode().ljust(4)[:4])
        return event

    def test_a_new_config_holds_at_once_and_for_the_next_sidecar(self):
        arena, address = self.consumer.arena(), self.consumer.status()["address"]
        self.consumer.reload({**CONFIG, "transports": ["shm"]})
        self.assertIs(self.consumer.arena(), arena)
        self.begin("a")
        self.assertEqual(self.finish().transport, "shm")

        with self.assertRaisesRegex(kvhaul.Refused, "invalid: .*kvhaul-plugin-nope was not found"):
            self.consumer.reload({**CONFIG, "transports": ["nope"]})
        self.consumer.reload()
        kill(sidecar_pid(self.consumer.status()))
        wait_for(lambda: self.consumer.arena(TIMEOUT) is not arena, "a new sidecar")
        status = self.consumer.status()
        self.assertEqual((status["address"], status["transports"][0]["name"]), (address, "shm"))

    def test_a_pull_is_listed_and_outlives_the_restart_of_a_frozen_plugin(self):
        address = self.producer.status()["address"]
        self.begin("warm")
        self.finish()
        with frozen(plugin_pid(self.producer.status())):
            self.begin("a")
            wait_for(lambda: self.consumer.requests()[0]["phase"] == "reading", "the read")
            self.assertEqual(self.consumer.requests()[0]["peers"], [address])
            self.producer.restart_transport("tcp")
            event = self.finish()
        self.assertEqual(event.peers, (address,))
        self.assertGreater(event.ms["read"], event.ms["total"] / 2)
        with self.assertRaisesRegex(kvhaul.Refused, "no transport"):
            self.producer.restart_transport("a/b")

    def test_an_open_offer_behind_an_early_ticket(self):
        source, key = self.producer.arena(), "ab" * 16
        ticket = {"address": self.producer.status()["address"], "key": key}
        self.consumer.pull("a/.", [ticket], self.consumer.arena(), [0], offer_wait=TIMEOUT)
        self.producer.offer("a/.", source, key=key, open=True)
        source.buffer[:4] = b"a/. "
        self.producer.extend("a/.", source, [0], 1, open=True)
        wait_for(lambda: self.consumer.arena().buffer[:4] == b"a/. ", "the first token")
        self.assertEqual(self.consumer.events(), [])
        self.producer.extend("a/.", source, [0], 2)
        self.assertEqual(self.finish().bytes, 16)
        with self.assertRaisesRegex(kvhaul.Refused, "conflict"):
            self.producer.extend("a/.", source, [0], 3)

    def test_a_kept_connection_that_the_sidecar_has_closed_costs_nothing(self):
        arena = self.producer.arena()
        for unread in (False, True):
            ours, theirs = socketpair()
            closing = threading.Thread(target=lambda s=theirs: (s.recv(1), s.close()))
            closing.start() if unread else theirs.close()
            api = API(self.producer._api.path, TIMEOUT)
            api._idle.append(ours)
            self.assertEqual(api.call("GET", "/v1/status")["incarnation"], arena.incarnation)
            self.assertEqual((ours.fileno(), len(api._idle)), (-1, 1))
            api.detach()

    def test_a_connection_whose_answer_was_its_last_is_not_kept(self):
        api, (ours, theirs) = API(self.producer._api.path, TIMEOUT), socketpair()
        self.addCleanup(api.detach)
        with theirs:
            api._idle.append(ours)
            theirs.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}")
            self.assertEqual(api.call("GET", "/v1/status"), {})
        self.assertIn("incarnation", api.call("GET", "/v1/status"))

    def test_drain_and_undo(self):
        self.producer.drain()
        with self.assertRaisesRegex(kvhaul.Refused, "shutdown: .*drained"):
            self.begin("a")
        self.producer.undrain()
        self.begin("b")
        self.finish()
