"""Runs the containers of examples/kubernetes with their own commands, each in a network namespace.

Its NetworkPolicies become firewall rules, and a stand-in for the API server lists the pods to the router.
"""

import contextlib
import http.server
import json
import re
import shutil
import subprocess
import threading
import unittest
import urllib.parse

import yaml

from tests import programs
from tests.real_vllm.fleet import Case, folder, prompt
from tests.real_vllm.servers import Program, cpu_arguments
from tests.support import ROOT, wait_for

NODE = "10.9.0.1"
ADDRESSES = {"prefill": "10.9.0.2", "decode": "10.9.0.3", "router": "10.9.0.4"}


def manifests(kind):
    files = (ROOT / "examples" / "kubernetes").glob("*.yaml")
    return [each for file in files for each in yaml.safe_load_all(file.read_text()) if each["kind"] == kind]


def template(name):
    return next(each for each in manifests("Deployment") if each["metadata"]["name"] == name)["spec"][
        "template"
    ]


def selected(selector):
    wanted = selector["matchLabels"].items()
    return [name for name in ADDRESSES if wanted <= template(name)["metadata"]["labels"].items()]


def firewall(name):
    """The node may reach any pod, as for probes. It also stands for Prometheus."""
    policies = [each["spec"] for each in manifests("NetworkPolicy")]
    rules = [rule for each in policies if name in selected(each["podSelector"]) for rule in each["ingress"]]
    lines = ["ct state established accept", "iifname lo accept", f"ip saddr {NODE} accept"]
    for rule in rules:
        peers = [
            peer for each in rule["from"] if "podSelector" in each for peer in selected(each["podSelector"])
        ]
        for peer in peers:
            for each in rule["ports"]:
                ports = f"{each['port']}-{each['endPort']}" if "endPort" in each else each["port"]
                lines.append(f"ip saddr {ADDRESSES[peer]} tcp dport {ports} accept")
    lines.insert(0, f"type filter hook input priority 0; policy {'drop' if rules else 'accept'}")
    return f"table ip t {{ chain c {{ {'; '.join(lines)}; }}; }}"


class ApiServer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, query = urllib.parse.urlsplit(self.path)[2:4]
        self.send_response(200 if path == "/api/v1/namespaces/kvhaul/pods" else 403)
        self.end_headers()
        if "watch=true" in query:
            self.server.over.wait()
            return
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        pods = [
            {"metadata": {"name": name, **template(name)["metadata"]}, "status": {**ready, "podIP": address}}
            for name, address in ADDRESSES.items()
        ]
        listing = {"apiVersion": "v1", "kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": pods}
        self.wfile.write(json.dumps(listing).encode())


class Pod(Program):
    def __init__(self, name, running, arguments=(), env=()):
        self.host, (self.container,) = ADDRESSES[name], template(name)["spec"]["containers"]
        holder = running.enter_context(
            subprocess.Popen(["unshare", "--net", "--mount", "cat"], stdin=-1, stdout=-1, bufsize=0)
        )
        holder.stdin.write(b"\n")
        holder.stdout.readline()  # It is in its namespaces by now.
        self.enter = ["nsenter", "--target", str(holder.pid), "--net", "--mount"]
        veth = f"ip link add {name} master pods up type veth peer name eth0 netns {holder.pid}"
        subprocess.run(veth.split(), check=True)
        self.exec(f"ip address add {self.host}/24 dev eth0; ip link set eth0 up; ip link set lo up")
        self.exec(f"nft '{firewall(name)}'")

        values = {"status.podIP": self.host, "metadata.namespace": "kvhaul"}
        values["MODEL"] = str(programs.tiny_models(folder()) / "model")
        own = {}
        for each in self.container["env"]:
            (source,) = each.get("valueFrom", {"": {}}).values()
            own[each["name"]] = each.get("value") or values[source.get("fieldPath") or source["key"]]
        command = [*self.container["command"], *self.container["args"]]
        command = [re.sub(r"\$\((\w+)\)", lambda name: own[name[1]], word) for word in command]
        self._mount_volumes(name)
        port = self._port("http")
        super().__init__(
            folder(), f"pod-{name}", port, [*self.enter, *command, *arguments], {**own, **dict(env)}
        )
        running.callback(self.kill)

    def _mount_volumes(self, name):
        """Layers over /etc and /home keep the mount points off the machine."""
        for top in ("etc", "home"):
            layer = folder() / f"pod-{name}-{top}"
            self.exec(f"mkdir {layer}; mount -t tmpfs tmpfs {layer}; mkdir {layer}/u {layer}/w")
            self.exec(
                f"mount -t overlay -o lowerdir=/{top},upperdir={layer}/u,workdir={layer}/w overlay /{top}"
            )
        for mount in self.container.get("volumeMounts", ()):
            self.exec(f"mkdir -p {mount['mountPath']}; mount -t tmpfs tmpfs {mount['mountPath']}")
            if mount["name"] == "secret":
                self.exec(f"echo 0123456789abcdef0123456789abcdef >{mount['mountPath']}/secret")

    def _port(self, name):
        return next(each["containerPort"] for each in self.container["ports"] if each["name"] == name)

    def exec(self, script):
        return subprocess.run([*self.enter, "sh", "-ec", script], check=True, stdout=-1, text=True).stdout

    def assert_probes_pass(self):
        for probe in (self.container[key]["httpGet"] for key in self.container if key.endswith("Probe")):
            assert self._port(probe["port"]) == self.port
            self.read(self.request("GET", probe["path"]))


@unittest.skipUnless(shutil.which("ip") and shutil.which("nft"), "this needs ip and nft")
class TheExample(Case):
    def setUp(self):
        self.running = self.enterContext(contextlib.ExitStack())
        script = f"ip link add pods up type bridge; ip address add {NODE}/24 dev pods"
        subprocess.run(["sh", "-ec", script], check=True)
        self.running.callback(subprocess.run, ["ip", "link", "delete", "pods"], check=True)

    def start_api_server(self):
        server = self.running.enter_context(http.server.ThreadingHTTPServer((NODE, 0), ApiServer))
        server.over = threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.running.callback(server.shutdown)
        self.running.callback(server.over.set)
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://{NODE}:{server.server_port}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "users": [{"name": "u", "user": {}}],
            "current-context": "c",
        }
        (folder() / "kubeconfig").write_text(json.dumps(config))
        return {"KUBECONFIG": str(folder() / "kubeconfig")}

    def test_it_hands_over_through_its_network_policy_and_names_a_port_that_is_blocked(self):
        prefill, decode = (Pod(name, self.running, cpu_arguments()) for name in ("prefill", "decode"))
        for pod in (prefill, decode):
            pod.ready().assert_probes_pass()
        router = Pod("router", self.running, env=self.start_api_server())
        router.steps = decode.steps
        wait_for(
            lambda: len(json.loads(router.ready().read(router.request("GET", "/workers")))["workers"]) == 2,
            "both",
        )
        router.assert_probes_pass()

        tokens = prompt()
        self.assert_right(router.complete(tokens), tokens, run=1)
        self.assertRegex(decode.read(decode.request("GET", "/metrics")), r'kvhaul_bytes_total.*"tcp"} [1-9]')
        listening = re.findall(r':(\d+) .*"kvhaul', prefill.exec("ss -Hltnp"))
        declared = [each["containerPort"] for each in prefill.container["ports"] if "kvhaul" in each["name"]]
        self.assertCountEqual(map(int, listening), declared)

        prefill.exec("nft insert rule ip t c tcp dport 6600 drop")
        with self.logged(decode, r"recomputing .*firewall.*10.9.0.2:6600.*no_transport, 99 tokens"):
            for _ in range(2):  # The first may stall on the connection that is there.
                tokens = prompt()
                self.assert_right(router.complete(tokens), tokens, run=len(tokens))
