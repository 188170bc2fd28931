"""Several hosts on this machine: network namespaces on a switch of their own, with no route to anything else."""

import shutil
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    namespace: str
    hosts_file: Path

    def command(self, *words):
        """Runs `words` on this host. Each wrapper execs, so the process that starts is the command's own."""
        own_name = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
        inside = ["unshare", "--uts", "--mount", "sh", "-c", own_name, "sh", self.name, str(self.hosts_file)]
        return ["ip", "netns", "exec", self.namespace, *inside, *map(str, words)]


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@contextmanager
def _namespace(name):
    _ip("netns", "add", name)
    try:
        yield name
    finally:
        _ip("netns", "delete", name)


def _plug_in(host, switch):
    _ip("-n", switch, "link", "add", host.name, "type", "veth", "peer", "name", "eth0", "netns", host.namespace)
    _ip("-n", switch, "link", "set", host.name, "master", "switch", "up")
    _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
    for interface in ("lo", "eth0"):
        _ip("-n", host.namespace, "link", "set", interface, "up")


@contextmanager
def hosts(count, *, know_each_other=True):
    """Hosts node0, node1, ... that share this machine's disks. Skips the test where they cannot be made.

    As on Debian and Ubuntu, each one's own name resolves to 127.0.1.1. This process cannot reach them, nor they its
    loopback, so a server that they need runs on one of them.
    """
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs iproute2 and unshare")
    prefix = f"trainer-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        made = [Host(f"node{n}", f"10.77.0.{n + 1}", f"{prefix}-{n}", folder / str(n)) for n in range(count)]
        try:
            switch = stack.enter_context(_namespace(f"{prefix}-switch"))
            _ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
            for host in made:
                stack.enter_context(_namespace(host.namespace))
                _plug_in(host, switch)
                others = [f"{other.address} {other.name}\n" for other in made if other != host and know_each_other]
                host.hosts_file.write_text("".join(["127.0.0.1 localhost\n", f"127.0.1.1 {host.name}\n", *others]))
                subprocess.run(host.command("true"), check=True, capture_output=True, text=True)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        yield made
