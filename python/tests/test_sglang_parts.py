"""The parts of the SGLang backend that need no SGLang: the rooms, on real sockets, and the settings' file."""

import contextlib
import importlib.util
import ipaddress
import json
import os
import random
import socket
import tempfile
import unittest
from types import SimpleNamespace as Fields
from unittest import mock

from kvhaul._engine.trust import Terms, sign
from kvhaul.sglang._board import Board
from kvhaul.sglang._seats import Seat, Seats
from tests.mutations import mutated, rounds
from tests.support import TIMEOUT, wait_for

SECRET = b"0123456789abcdef"


def trust(*secrets, networks=()):
    terms = Terms(list(secrets or [SECRET]), list(map(ipaddress.ip_network, networks)))
    return Fields(terms=lambda: terms)


class Rooms(unittest.TestCase):
    def setUp(self):
        self.board = Board("127.0.0.1", 0, workers=4, http_port=30000, trust=trust())
        self.address = self.board.server.sockets[0].getsockname()
        self.prefill, self.decode = (Seats(side, 0, TIMEOUT, trust()) for side in ("prefill", "decode"))

    def sit(self, seats, room=1, prompt="p", request="r", ranks=1, note=None):
        seat = Seat(self.address, lambda: None)
        seats.join(seat, room, prompt, request, ranks)
        if note is not None:
            seats.say(seat, {"from": note})
        return seat

    def hears(self, seat, *speakers):
        wait_for(lambda: len(seat.notes) >= len(speakers), f"the notes of {speakers}")
        self.assertCountEqual([note["from"] for note in seat.notes], speakers)

    def raw(self, *messages):
        """A rank that sends these, and no sign of life."""
        connection = socket.create_connection(self.address, TIMEOUT)
        self.addCleanup(connection.close)
        connection.sendall(b'{"kvhaul": 2, "nonce": "n"}\n')
        with connection.makefile("rb") as lines:
            nonces = json.dumps(["n", json.loads(lines.readline())["nonce"]])
        signed = [
            sign(SECRET, f"line {nonces} True {number}", text).encode() + b" " + text + b"\n"
            for number, text in enumerate(json.dumps(message).encode() for message in messages)
        ]
        connection.sendall(b"".join(signed))
        return connection

    def raw_prefill(self, patience=TIMEOUT):
        join = {"room": 1, "prompt": "p", "request": "r", "ranks": 1}
        hello = {"side": "prefill", "worker": 3, "patience": patience}
        return self.raw(hello, {"seat": 0, "join": join}, {"seat": 0, "note": {"from": "p"}})

    def test_each_rank_hears_all_of_the_other_side_whoever_came_first(self):
        decoders = [self.sit(self.decode, ranks=2, note="d0")]
        prefill = self.sit(self.prefill, note="p")
        self.hears(prefill, "d0")
        decoders.append(self.sit(self.decode, ranks=2, note="d1"))
        self.hears(prefill, "d0", "d1")
        for seat in decoders:
            self.hears(seat, "p")
            self.decode.leave(seat)
        self.prefill.leave(prefill)
        wait_for(lambda: not self.board._rooms, "the room to close")
        self.assertEqual([seat.cause for seat in (prefill, *decoders)], [""] * 3)

    def test_the_number_of_a_room_is_not_enough(self):
        prefill = self.sit(self.prefill, note="ticket")
        stranger = self.sit(self.decode, prompt="a guess", request="s", note="stranger")
        owner = self.sit(self.decode, note="owner")
        self.hears(owner, "ticket")
        self.hears(prefill, "owner")
        self.assertEqual(stranger.notes, [])

    def test_requests_that_are_alike_meet_in_order(self):
        prefills = [self.sit(self.prefill, request=name, note=name) for name in "ab"]
        decoders = [self.sit(self.decode, request=name, ranks=2, note=name) for name in "xyyx"]
        self.hears(prefills[0], "x", "x")
        self.hears(prefills[1], "y", "y")
        for seat, speaker in zip(decoders, "abba"):
            self.hears(seat, speaker)

    def test_a_failure_reaches_a_rank_that_comes_later_as_one_line(self):
        self.prefill.leave(self.sit(self.prefill), "it was\naborted", "cancelled")
        wait_for(lambda: any(rooms[0].cause for rooms in list(self.board._rooms.values())), "the failure")
        late = self.sit(self.decode)
        self.assertEqual(wait_for(lambda: late.cause, "the cause"), r"prefill worker 0: it was\naborted")
        self.assertEqual(late.code, "cancelled")

    def test_a_lost_prefill_rank_fails_what_it_had_and_what_waits_for_it(self):
        for patience, cause in ((TIMEOUT, "has closed its connection"), (1, "has been silent for 1 s")):
            self.setUp()
            connection, seats = self.raw_prefill(patience), [self.sit(self.decode, room) for room in (1, 2)]
            self.hears(seats[0], "p")
            if patience == TIMEOUT:
                connection.close()
            for seat in seats:
                self.assertEqual(wait_for(lambda s=seat: s.cause, "the cause"), f"prefill worker 3 {cause}")

    def test_only_the_last_line_of_a_known_rank_counts_as_its_loss(self):
        self.raw_prefill()
        self.hears(self.sit(self.decode), "p")
        for worker in (3, 999):
            stray = self.raw({"side": "prefill", "worker": worker, "patience": 1}, {"seat": None})
            with contextlib.suppress(ConnectionError):
                while stray.recv(100):
                    pass
        waiting = self.sit(self.decode, room=2)
        self.sit(self.prefill, room=2)
        wait_for(lambda: waiting.met, "the two sides to meet")
        self.assertEqual(self.board._lost, {})

    def test_only_a_rank_with_the_secret_gets_in(self):
        prefill = self.sit(self.prefill, note="ticket")
        for secret in (b"another secret!!", b""):
            stranger = self.sit(Seats("decode", 0, TIMEOUT, trust(secret)), note="stranger")
            self.assertRegex(wait_for(lambda s=stranger: s.cause, "the cause"), "another secret|closed its")
            self.assertEqual((stranger.met, stranger.notes, stranger.server), (False, [], None))
        rotating = self.sit(Seats("decode", 0, TIMEOUT, trust(SECRET, b"another secret!!")), note="owner")
        self.hears(rotating, "ticket")
        self.hears(prefill, "owner")
        self.assertEqual(rotating.server, ("127.0.0.1", 30000))

    def test_an_address_that_a_client_forged_is_told_nothing_of_the_request(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = listener.getsockname()
            confined = self.sit(Seats("decode", 0, TIMEOUT, trust(networks=["10.0.0.0/8"])))
            self.assertIn("outside allowed_networks", wait_for(lambda: confined.cause, "the cause"))
            seat = self.sit(self.decode, prompt="the hash")
            with listener.accept()[0] as connection, connection.makefile("rb") as lines:
                connection.sendall(b'{"kvhaul": 2, "nonce": "n"}\n')
                heard = lines.readline() + lines.readline()
                connection.sendall(b'00 {"server": ["a", 1]}\n')
                self.assertIn("has another secret", wait_for(lambda: seat.cause, "the cause"))
                with contextlib.suppress(ConnectionError):
                    heard += lines.read()
        self.assertNotIn(b"the hash", heard)

    def test_without_a_secret_only_this_user_gets_in(self):
        self.address = Board("127.0.0.1", 0, 1, 30000, trust(b"")).server.sockets[0].getsockname()
        own = self.sit(Seats("decode", 0, TIMEOUT, trust(b"")))
        wait_for(lambda: own.server, "the greeting")
        with mock.patch.object(os, "geteuid", lambda: 4242):  # So the sockets are another user's.
            other = self.sit(Seats("decode", 0, TIMEOUT, trust(b"")))
            self.assertRegex(wait_for(lambda: other.cause, "the cause"), "not this user's|closed its")

    def test_a_silent_server(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = listener.getsockname()
            seat = self.sit(Seats("decode", 0, 1, trust()))
            self.assertIn("has been silent for 1 s", wait_for(lambda: seat.cause, "the cause"))

    def test_nonsense_costs_only_its_own_connection(self):
        dice, waiting = random.Random(0), self.sit(self.decode, room=-5)
        join = {"room": 1, "prompt": "p", "request": "r", "ranks": 1}
        hello = {"side": "decode", "worker": 0, "patience": 1}
        leave = {"seat": 0, "leave": "x", "code": "busy"}
        tails = [b"", b"\xff\n", b"[" * 9000 + b"\n", b"3\n", b"x" * 70000]
        with self.assertNoLogs("asyncio") if hasattr(self, "assertNoLogs") else mock.MagicMock():
            for _ in rounds(300):
                messages = [hello, {"seat": 0, "join": join}, {"seat": 0, "note": {}}, leave]
                connection = self.raw(*mutated(dice, messages))
                with contextlib.suppress(ConnectionError):  # It may have been closed already.
                    connection.sendall(dice.choice(tails))
                connection.close()
            self.sit(self.prefill, room=-5, note="p")
            self.hears(waiting, "p")


@unittest.skipUnless(importlib.util.find_spec("yaml"), "PyYAML is not installed")
class SettingsFile(unittest.TestCase):
    def read(self, content):
        from kvhaul.sglang._settings import Settings

        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            with mock.patch.dict(os.environ, KVHAUL_CONFIG=file.name):
                return Settings()

    def test_as_people_save_it(self):
        keys = {"listen": "0.0.0.0:5600", "pool_tokens": 9, "timeouts": {"stall": "1m500MS"}}
        typed = "\r\nlisten: 0.0.0.0:5600\r\n\r\nmodel:\r\npool_tokens: 9\r\ntimeouts: {stall: 1m500MS}\r\n"
        for text in (typed, json.dumps(keys, indent="\t")):
            for encoding in ("utf-8", "utf-8-sig", "utf-16"):
                settings = self.read(text.encode(encoding))
                config = settings.of_worker(1, lambda: "10.0.0.5", "")
                self.assertEqual((config["listen"], config["advertise"]), ("0.0.0.0:5601", "10.0.0.5:5601"))
                self.assertEqual((settings.pool_tokens, settings.stall_seconds()), (9, 60.5))
        self.assertEqual(self.read(b"timeouts: {stall: 1m 30 S}").stall_seconds(), 90)
        with tempfile.NamedTemporaryFile(buffering=0) as overlay:
            overlay.write(b"timeouts: {stall: 500 ms}")
            both = f"timeouts: {{stall: 9s}}\noverlay_file: {overlay.name}"
            self.assertEqual(self.read(both.encode()).stall_seconds(), 0.5)
        self.assertIsNone(self.read(b"# nothing\n").pool_tokens)
        self.assertNotIn(
            "pool_wait_seconds", self.read(b"pool_wait_seconds: 2.5").sidecar_config(0, "", None)
        )

    def test_the_ib_devices_of_the_command_line_are_nixls(self):
        config = self.read(b"{}").sidecar_config(0, "0000:1b:00.0", "mlx5_0, mlx5_1:2")
        self.assertEqual(config["transports"], ["shm", {"name": "nixl", "optional": True}, "tcp"])
        options = [each["options"] for each in config["transport_defaults"] if each["name"] == "nixl"]
        self.assertEqual(options, [{"near": "0000:1b:00.0"}, {"devices": ["mlx5_0:1", "mlx5_1:2"]}])
        self.assertEqual(
            self.read(b"transports: [tcp]").sidecar_config(0, "", "mlx5_0")["transports"], ["tcp"]
        )
        self.assertNotIn("transports", self.read(b"{}").sidecar_config(0, "", None))
        self.assertEqual(self.read(b"format: 2026-01-01").format, "2026-01-01")

    def test_mistakes_are_named(self):
        for content, cause in {
            b"pool_tokens: 1\npool_tokens: 2": "`pool_tokens` is repeated\n.*line 2",
            b"pool_tokens: many": "`pool_tokens` must be of type int",
            b"- listen": "must be a map",
            b"listen: [": "line 2",
            b"cache: {}": "`cache` cannot be set",
            b"#" * (1 << 20) + b"\n": "larger than 1 MiB",
        }.items():
            with self.assertRaisesRegex(ValueError, f"(?s)KVHAUL_CONFIG=/.*{cause}"):
                self.read(content)
