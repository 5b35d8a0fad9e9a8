"""Releases of SGLang that have not been tested. These tests also suit one that really has not."""

from tests.real_sglang.fleet import Case
from tests.real_sglang.servers import Pair, prompt

RAISED = "sglang.__version__ = '9.9.0'"


class Untested(Case):
    def untested(self, name, role, *arguments, change="", **options):
        return self.own(name, role, *arguments, env={"KVHAUL_TEST_BEFORE": f"{RAISED}; {change}"}, **options)

    def assert_refused(self, change, cause):
        server = self.untested("changed", "prefill", change=change)
        self.assertNotEqual(server.exit_code(), 0)
        self.assertRegex(server.log.read_text(), f"does not support the interface of SGLang 9.9.0: {cause}")

    def test_they_start_with_one_warning_and_pair_only_if_alike(self):
        self.alone = self.own("untested-alone", model="gemma3")
        alike = "--page-size", 4, "--tp", 2
        prefill = self.untested("untested-prefill", "prefill", *alike, model="gemma3")
        decode = self.untested("untested-decode", "decode", *alike, model="gemma3")
        unlike = self.untested("untested-unlike", "decode", model="gemma3")
        self.assert_hands_over(prefill, decode, 3, 101, 700)
        self.assertEqual(decode.log.read_text().count("has not been tested with SGLang 9.9.0"), 1)
        cause = "incompatible: .*page_size=1.*page_size=4 tp_size=2"
        self.assert_fails(unlike, Pair(prefill, unlike).send(prompt())[1], cause)

    def test_a_renamed_hook_is_refused_by_name(self):
        queue = "sglang.srt.disaggregation.prefill.PrefillBootstrapQueue"
        change = f"{queue}.make_sender = {queue}.create_sender; del {queue}.create_sender"
        self.assert_refused(change, "PrefillBootstrapQueue.create_sender is gone")

    def test_a_new_field_of_the_caches_description_is_refused_by_name(self):
        args = "sglang.srt.disaggregation.base.conn.KVArgs"
        change = f"{args}.__init__ = lambda self: setattr(self, 'ring_data_ptrs', [4096])"
        self.assert_refused(change, "KVArgs.ring_data_ptrs is new")
