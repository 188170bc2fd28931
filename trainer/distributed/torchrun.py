"""torchrun, with its own options, as launch/torchrun.sh starts it: no node depends on how its host name resolves."""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
import time
from argparse import Namespace

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import PContext
from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config, parse_rendezvous_endpoint

from trainer.distributed.network import address_towards, addresses_of, interface_with


def _is_this_node(host: str) -> bool:
    # A Kubernetes pod's full name may not resolve yet when it starts.
    same_name = host.partition(".")[0] == socket.gethostname()
    return same_name or any(ipaddress.ip_address(a).is_loopback or interface_with(a) for a in addresses_of(host))


def _port_is_free(port: int) -> bool:
    try:
        socket.create_server(("", port)).close()
    except OSError:
        return False
    return True


def _wait_for_head(head: str, port: int, seconds: int) -> None:
    """torchrun gives up after 60 s, which a node that has to pull its image does not meet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((head, port), timeout=5):
            return
        time.sleep(1)
    sys.exit(f"error: Nothing answered at {head}:{port} within {seconds} s. Check HEAD and PORT, or raise WAIT.")


def _settle_addresses(options: Namespace) -> None:
    """torchrun finds the head, and names each node to the others, by host name alone."""
    head, port = parse_rendezvous_endpoint(options.rdzv_endpoint, default_port=29500)
    if not _is_this_node(head):
        _wait_for_head(head, port, int(_parse_rendezvous_config(options.rdzv_conf).get("join_timeout", 600)))
        options.local_addr = options.local_addr or address_towards(head)
        return
    options.local_addr = options.local_addr or head
    # Several nodes can share a machine. On loopback torchrun lets them race for the port.
    if (address_towards(head) or not addresses_of(head)) and _port_is_free(port):
        options.rdzv_conf = ",".join(filter(None, ["is_host=1", options.rdzv_conf]))


def _allow_time_to_save(options: Namespace) -> None:
    """torch 2.9 does not read this variable, and kills the ranks 30 s after a stop signal."""
    seconds = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if seconds and not hasattr(options, "shutdown_timeout"):
        PContext.close = functools.partialmethod(PContext.close, timeout=int(seconds))  # type: ignore[assignment]


def main() -> None:
    options = run.parse_args(None)
    _settle_addresses(options)
    _allow_time_to_save(options)
    run.run(options)


if __name__ == "__main__":
    main()
