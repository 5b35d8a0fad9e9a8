"""The common checks of the tests that step engines by hand."""

import itertools
import time
import unittest
from unittest import mock

from vllm.v1.request import RequestStatus

from kvhaul._engine import cuts
from tests.programs import require_private_network
from tests.real_vllm.stepped import Engine, answer
from tests.support import TIMEOUT

PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": None}
# A consumer waits this stall time for an offer that is not there, in case it is still to be made.
IMPATIENT = {"timeouts": {"start": "60s", "stall": "3s", "pull": "120s", "lease": "120s", "drain": "1ms"}}

fresh = itertools.count()


def prompt(length=22):
    return [next(fresh) for _ in range(length)]


def client(engine, rank=0):
    return engine.workers[rank]._worker._client


class EngineCase(unittest.TestCase):
    overlap = on_device = False

    def setUp(self):
        require_private_network()
        self.engines = []
        self.enterContext(mock.patch.object(cuts, "PART_TOKENS", 8))

    def engine(self, *tables, **options):
        self.engines.append(Engine(*tables, overlap=self.overlap, on_device=self.on_device, **options))
        self.addCleanup(self.engines[-1].close)
        return self.engines[-1]

    def run_until(self, condition, what):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            self.assertLess(time.monotonic(), deadline, f"timed out waiting for {what}")
            for engine in self.engines:
                engine.step()

    def complete(self, request):
        self.run_until(lambda: request.finished, "a request to finish")
        return request

    def prefill(self, engine, tokens):
        request = self.complete(engine.add(tokens, PREFILL))
        engine.step()  # The one that frees its blocks.
        return request.params

    def assert_right(self, request, tokens_run):
        self.complete(request)
        self.assertEqual(request.token, answer(list(request.prompt_token_ids)))
        self.assertEqual(request.tokens_run, tokens_run)

    def assert_hands_over(self, producer, consumer, length=22):
        tokens = prompt(length)
        self.assert_right(consumer.add(tokens, self.prefill(producer, tokens)), 1)

    def assert_nothing_held(self):
        """Leases last far longer than this waits, so none is freed by running out."""

        def held(engine):
            scheduler, offers = engine.connector._scheduler, engine.connector._scheduler.offers
            yield from (engine.requests, engine.reports, scheduler._requests, scheduler._intake._readers)
            yield scheduler.recomputes._expected
            yield from (offers._families, offers._live, offers._loans, offers._unreturned, offers._endings)
            for worker in (connector._worker for connector in engine.workers if connector._worker):
                yield worker._context.transfers
                yield not worker._context.pool.is_unused
                worker._client.arena(TIMEOUT)
                yield from worker._client.status()["live"].values()

        self.run_until(lambda: not any(any(held(e)) for e in self.engines), "everything to be freed")

    def start_pull(self, consumer, tokens, params):
        request = consumer.add(tokens, params)
        consumer.step()
        self.assertEqual(request.status, RequestStatus.WAITING_FOR_REMOTE_KVS)
        return request
