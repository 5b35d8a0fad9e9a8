"""The parts of the vLLM connector that need neither vLLM nor torch."""

import contextlib
import itertools
import os
import random
import unittest
from types import SimpleNamespace as Fields
from unittest import mock

from kvhaul._engine.cuts import Cuts
from kvhaul._engine.origin import Origin
from kvhaul._engine.trust import Terms
from kvhaul.vllm._handoff import Handoff, reaches_router, sample_of
from kvhaul.vllm._settings import Settings
from tests.mutations import mutated, rounds


def settings(tp=1, pp=1, engine=0, **extra):
    parallel = Fields(
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        data_parallel_rank=0,
        data_parallel_index=engine,
        decode_context_parallel_size=1,
    )
    return Settings(
        Fields(kv_transfer_config=Fields(kv_connector_extra_config=extra), parallel_config=parallel)
    )


def request(id="r", tokens=(1, 2, 3, 4, 5), media=(), params=None, output="FINAL_ONLY"):
    return Fields(
        request_id=id,
        prompt_token_ids=list(tokens),
        num_prompt_tokens=len(tokens),
        mm_features=[
            Fields(data=None, identifier=name, mm_position=Fields(offset=0, length=2)) for name in media
        ],
        lora_request=None,
        abort_immediately=False,
        kv_transfer_params=params,
        sampling_params=Fields(output_kind=Fields(name=output)),
    )


NO_SECRET = Terms([b""], [])


def parse(request, terms=NO_SECRET):
    return Handoff.parse(request, request.kv_transfer_params["kvhaul"], terms)


def offered(request, addresses, terms=NO_SECRET):
    return {"kvhaul": Handoff.create(request, addresses, ["kv"], {}, Cuts(4, 512), Origin()).fields(terms)}


class Configuring(unittest.TestCase):
    def test_a_bad_setting_is_refused_by_name(self):
        for name, value in [
            ("pool_tokens", "9"),
            ("pool_tokens", 0),
            ("pool_requests", 0),
            ("pool_wait_seconds", "1"),
            ("cache", {}),
            ("cache_form", "flat"),
            ("cache_form", True),
            ("pairing", 1),
            ("transfer_mode", "both"),
            ("port_offset", 1),
        ]:
            self.assertRaisesRegex(ValueError, name, settings, **{name: value})
        self.assertRaisesRegex(ValueError, "listen", settings(listen="5600").sidecar_config, 0, "")

    def test_any_settings_give_a_config_or_an_error(self):
        keys = {"listen": "0.0.0.0:5600", "advertise": "a:1", "metrics": ":9000", "socket": "/run/k"}
        keys.update(pool_tokens=9, cache_form="pages", transfer_mode="push", program="kvhaul")
        keys.update(allowed_networks=["10.0.0.0/8"], secret_file="", other_secret_files=[], overlay_file="")
        dice = random.Random(0)
        with mock.patch("kvhaul.vllm._settings.own_ip", lambda: "::1"):
            for _ in rounds(2000):
                with self.subTest(changed := mutated(dice, keys)), contextlib.suppress(ValueError):
                    chosen = settings(tp=2, **changed)
                    self.assertRegex(chosen.sidecar_config(1, "")["listen"], r":\d+$")
                    self.assertTrue(chosen.trust().terms().secrets)

    def test_letter_case_does_not_matter_in_a_form(self):
        self.assertEqual(settings(cache_form=" Opaque").cache_form, "opaque")

    def test_each_worker_has_addresses_of_its_own(self):
        second_engine = settings(tp=2, engine=1, listen="[::]:7000", metrics=":9000", socket="/run/k")
        with mock.patch("kvhaul.vllm._settings.own_ip", lambda: "::1"):
            self.assertEqual(
                second_engine.sidecar_config(1, "0000:1b:00.0"),
                {
                    "listen": "[::]:7003",
                    "advertise": "[::1]:7003",
                    "metrics": ":9003",
                    "socket": "/run/k.3",
                    "port_offset": 3,
                    "transport_defaults": [
                        {"name": "tcp", "options": {"port": 8000}},
                        {"name": "nixl", "options": {"near": "0000:1b:00.0"}},
                    ],
                },
            )
        later_stage = settings(tp=2, pp=3, engine=1, listen="127.0.0.1:5600")
        self.assertEqual(later_stage.sidecar_config(5, "")["listen"], "127.0.0.1:5611")
        defaults = settings(listen="a:65000").sidecar_config(0, "")["transport_defaults"]
        self.assertEqual(defaults, [{"name": "tcp", "options": {"port": 64000}}])

    def test_by_default_it_takes_free_ports_at_the_address_that_a_platform_gives_nixl(self):
        def listen(host, secret="", **keys):
            with mock.patch.dict(os.environ, VLLM_NIXL_SIDE_CHANNEL_HOST=host, KVHAUL_SECRET=secret):
                chosen = settings(tp=2, **keys)
            return chosen.sidecar_config(1, "")["listen"], "no secret" in chosen.warning

        self.assertEqual(listen(""), ("127.0.0.1:0", False))
        self.assertEqual(listen("localhost"), ("127.0.0.1:0", False))
        self.assertEqual(listen("10.0.0.5"), ("127.0.0.1:0", True))
        self.assertEqual(listen("10.0.0.5", "s" * 16), ("10.0.0.5:0", False))
        self.assertEqual(listen("fd00::5", "s" * 16), ("[fd00::5]:0", False))
        self.assertEqual(listen("10.0.0.5", "s" * 16, listen="10.0.0.6:5600"), ("10.0.0.6:5601", False))


class Parameters(unittest.TestCase):
    def test_any_address_of_a_sidecar_is_accepted(self):
        addresses = ["127.0.0.1:1", "prefill-0.kv_haul.test:65535", "[::1]:5600", "[fe80::1%eth0]:5600"]
        params = offered(request(), addresses)
        self.assertEqual(parse(request(params=params)).addresses, addresses)

    def test_a_signature_holds_through_each_step_of_a_rotation_and_no_longer(self):
        steps = [Terms(secrets, []) for secrets in ([b"old"], [b"old", b"new"], [b"new", b"old"], [b"new"])]
        for (n, prefill), (m, decode) in itertools.product(enumerate(steps), repeat=2):
            signed = request(params=offered(request(), ["a:1"], prefill))
            if abs(n - m) <= 1:
                self.assertEqual(parse(signed, terms=decode).tokens, 4)
            elif abs(n - m) == 3:
                self.assertRaisesRegex(ValueError, "not signed", parse, signed, terms=decode)

    def test_a_prompt_that_has_lost_media_is_told_from_another_prompt(self):
        params = offered(request(media="ab"), ["a:1"])
        for media in ("ab", "a", ""):
            stated = parse(request(media=media, params=params)).media
            self.assertEqual((stated.count, stated.end), (2, 2))
        text_params = offered(request(), ["a:1"])
        for other in (
            request(media="ac", params=params),
            request(tokens=(9, 9, 9, 9, 9), params=params),
            request(media="a", params=text_params),
            request(params={"kvhaul": {**params["kvhaul"], "media": [2, 1, *params["kvhaul"]["media"][2:]]}}),
            request(media="ab", params={"kvhaul": {**params["kvhaul"], "groups": ["kv", "draft.kv"]}}),
        ):
            self.assertRaisesRegex(ValueError, "another prompt", parse, other)

    def test_only_the_samples_of_one_prompt_are_a_family(self):
        family = sample_of(request("17_cmpl-x-0"))
        self.assertEqual(sample_of(request("0_cmpl-x-0")), family)
        for other in (request("0_cmpl-y-0"), request("1_cmpl-x-0", tokens=(1, 2))):
            self.assertNotEqual(sample_of(other), family)
        self.assertIsNone(sample_of(request("cmpl-x-0")))

    def test_of_a_list_of_prompts_only_the_first_reaches_the_router(self):
        for id in ("cmpl-x-0", "cmpl-x-0-12345678", "cmpl-a-7-0-0badf00d", "3_cmpl-x-0", "chatcmpl-x-1", "7"):
            self.assertTrue(reaches_router(request(id)), id)
        for id in ("cmpl-x-1", "cmpl-x-10-12345678", "3_cmpl-x-2-0badf00d"):
            self.assertFalse(reaches_router(request(id)), id)
            self.assertTrue(reaches_router(request(id, output="DELTA")), "a stream has each prompt's")
