"""What dies, freezes or is aborted in the middle of a prefill costs only its request.

The causes show which mechanism acted. `make bench-sglang` has the times.
"""

import contextlib
import os
import signal

from tests.programs import Failed
from tests.real_sglang.fleet import CHUNK, CHUNKED, Case, servers
from tests.real_sglang.servers import Pair, prompt
from tests.support import frozen, kill, plugin_pid, sidecar_pid, wait_for

LONG = 7 * CHUNK
IMPATIENT = {"timeouts": {"start": "60s", "stall": "3s"}}


def shm_pid(status):
    return plugin_pid(status, "shm")


@contextlib.contextmanager
def midway(pair, tokens=None, **fields):
    """Yields a request's connections once its first part has arrived. The third chunk is not computed yet."""
    with pair.prefill.hanging(step=3):
        before = pair.decode.pulled_bytes()
        connections = pair.send(tokens or prompt(LONG), **fields)
        wait_for(lambda: pair.decode.pulled_bytes() > before, "a part")
        yield connections


class PrefillServer(Case):
    def test_killed(self):
        (decode,) = servers("decode")
        pair = Pair(self.own("killed", "prefill", *CHUNKED), decode)
        with midway(pair) as (_, moving):
            queued = decode.send(prompt(), **pair.room())
            pair.prefill.kill()
        self.assert_fails(decode, moving, "has closed its connection|peer_lost|lease_expired")
        self.assert_fails(decode, queued, "has closed its connection|cannot be reached")
        self.assert_fails(decode, decode.send(prompt(), **pair.room()), "cannot be reached")
        self.assert_nothing_held(*servers("prefill"), decode)

    def test_frozen_while_its_sidecar_runs(self):
        decode = self.own("beside-frozen", "decode", settings=IMPATIENT)
        pair = Pair(self.own("frozen", "prefill", *CHUNKED, settings=IMPATIENT), decode)
        with midway(pair) as (_, moving):
            os.killpg(pair.prefill.process.pid, signal.SIGSTOP)
            self.assert_fails(decode, moving, "bootstrap port.* has been silent for 3 s")
            os.killpg(pair.prefill.process.pid, signal.SIGCONT)
        self.assert_hands_over(*servers("prefill"), decode, 100)
        self.assert_nothing_held(pair.prefill, decode)

        with midway(pair) as (_, moving), frozen(pair.prefill.prefill_steps()[-1][0]):
            queued = decode.send(prompt(), **pair.room())
            for connection in (moving, queued):
                self.assert_fails(decode, connection, "prefill worker 0 has been silent for 3 s")
        self.assert_hands_over(*servers("prefill"), decode, 100)

        def served():  # The server takes no request until its rank has woken up and connected again.
            with contextlib.suppress(Failed):
                return pair.generate(prompt(2))

        wait_for(served, "the rank to be back")
        self.assert_nothing_held(pair.prefill, decode)

    def test_hung_while_all_else_runs(self):
        decode = self.own("beside-hung", "decode", env={"SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "6"})
        pair = Pair(*servers("prefill"), decode)
        with midway(pair) as (sent, moving):
            self.assert_fails(decode, moving, "did not arrive within SGLANG_DISAGGREGATION_WAITING_TIMEOUT")
        self.assert_ends_unanswered(pair.prefill, sent)
        self.assert_nothing_held(pair.prefill, decode)


class Decoder(Case):
    def test_killed(self):
        pair = Pair(*servers("prefill"), self.own("killed-decoder", "decode"))
        with midway(pair) as (sent, _):
            pair.decode.kill()
            wait_for(lambda: not pair.prefill.ask("requests")["requests"], "the offers to end")
        self.assert_ends_unanswered(pair.prefill, sent)
        self.assert_nothing_held(*servers("prefill", "decode"))

    def test_absent(self):
        prefill = self.own("lonely", "prefill", env={"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "3"})
        pair = Pair(prefill, *servers("decode"))
        self.assert_fails(prefill, prefill.send(prompt(), **pair.room()), "BOOTSTRAP_TIMEOUT, 3 s")
        self.assert_nothing_held(prefill, pair.decode)


class Aborts(Case):
    def test_on_the_decoder(self):
        for names in (("prefill", "decode"), ("prefill-tp2-pages", "decode-tp2")):
            pair = Pair(*servers(*names))
            before, ranks = len(pair.prefill.prefill_steps()), 1 + ("tp2" in names[0])
            with pair.prefill.hanging(step=2 * ranks) as hung:
                sent, moving = pair.send(prompt(LONG), rid="gone")
                hung()
                self.abort(pair.decode, "gone")
                self.assert_ends_unanswered(pair.decode, moving)
                wait_for(lambda p=pair: not p.prefill.ask("requests")["requests"], "the offers to end")
            self.assert_ends_unanswered(pair.prefill, sent)
            self.assertEqual(len(pair.prefill.prefill_steps()) - before, 2 * ranks, "the prefill went on")
            self.assert_nothing_held(pair.prefill, pair.decode)

    def test_on_the_prefill_server(self):
        pair = Pair(*servers("prefill", "decode"))
        with midway(pair, rid="gone") as (sent, moving):
            self.abort(pair.prefill, "gone")
        self.assert_fails(pair.decode, moving, "prefill worker 0: the request was aborted|lease_expired")
        self.assert_ends_unanswered(pair.prefill, sent)
        self.assert_nothing_held(pair.prefill, pair.decode)

    def test_before_the_other_half_arrives(self):
        pair = Pair(*servers("prefill", "decode"))
        for first, second in ((pair.prefill, pair.decode), (pair.decode, pair.prefill)):
            room, tokens = pair.room(), prompt()
            early = first.send(tokens, rid="early", **room)
            self.assert_hands_over(pair.prefill, pair.decode, 10)  # By now the scheduler has it.
            self.abort(first, "early")
            self.assert_ends_unanswered(first, early)
            self.assert_fails(second, second.send(tokens, **room), "(?i)aborted")
        self.assert_nothing_held(pair.prefill, pair.decode)


class Sidecars(Case):
    def assert_costs_one_request(self, side, cause):
        pair = Pair(*servers("prefill", "decode"))
        server = getattr(pair, side)
        with midway(pair) as (sent, moving):
            kill(victim := sidecar_pid(server.ask("status")))
            self.assert_fails(pair.decode, moving, cause)
        self.assert_ends_unanswered(pair.prefill, sent)
        wait_for(lambda: sidecar_pid(server.ask("status")) != victim, "its replacement")
        self.assert_nothing_held(pair.prefill, pair.decode)

    def test_that_of_the_prefill_server_dies(self):
        self.assert_costs_one_request("prefill", "peer_lost")

    def test_that_of_the_decoder_dies(self):
        self.assert_costs_one_request("decode", "sidecar_lost: the sidecar died of signal 9")

    def test_a_plugin_dies_between_two_chunks(self):
        pair = Pair(*servers("prefill", "decode"))
        for server in (pair.prefill, pair.decode):
            tokens = prompt(LONG)
            with midway(pair, tokens) as connections:
                kill(victim := shm_pid(server.ask("status")))
                wait_for(lambda s=server, v=victim: shm_pid(s.ask("status")) not in (0, v), "its replacement")
            self.assert_right(pair.receive(connections), tokens)

    def test_a_plugin_dies_in_a_read(self):
        for side in ("prefill", "decode"):
            pair = Pair(*servers("prefill-tcp", "decode"))
            self.assert_hands_over(pair.prefill, pair.decode, 10)
            with frozen(plugin_pid(pair.prefill.ask("status"))):
                sent, moving = pair.send(prompt())
                pair.prefill.read(sent)
                reading = lambda p=pair: [r["phase"] for r in p.decode.ask("requests")["requests"]]  # noqa: E731
                wait_for(lambda r=reading: r() == ["reading"], "the read to begin")
                server = getattr(pair, side)
                kill(victim := plugin_pid(server.ask("status")))
                self.assert_fails(pair.decode, moving, "(plugin|peer|transport)_[a-z]+: .*tcp")
            wait_for(lambda s=server, v=victim: plugin_pid(s.ask("status")) not in (0, v), "its replacement")
            self.assert_nothing_held(pair.prefill, pair.decode)
