"""Which of this node's addresses the other nodes can reach. Its host name often resolves to loopback."""

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch.distributed as dist

_ANY_PORT = 9


def addresses_of(host: str) -> list[str]:
    """IPv4 first, as gloo orders the addresses of an interface."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except OSError:
        return []
    return sorted((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def address_towards(host: str) -> str | None:
    """The address from which this node reaches `host`. None if that is loopback, or if there is no route."""
    for address in addresses_of(host):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, _ANY_PORT))  # only looks the route up: nothing is sent
            own = probe.getsockname()[0]
            return None if ipaddress.ip_address(own).is_loopback else own
    return None


def interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Has gloo listen where this node reaches rank 0's. By itself it takes the address of the host name."""
    own = address_towards(os.environ["MASTER_ADDR"]) if size > 1 else None
    store.set(f"address/{rank}", own or "")
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    if not own:  # this is rank 0's node, which knows itself as loopback: take the route to any other node
        posted = (store.get(f"address/{other}").decode() for other in range(size))
        own = next((address_towards(address) for address in posted if address), None)
    if own and addresses_of(socket.gethostname()) != [own] and (interface := interface_with(own)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def own_address() -> str:
    """Where gloo listens on this node, and so where the others reach it."""
    interface = psutil.net_if_addrs().get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0], [])
    named = [each.address for kind in (socket.AF_INET, socket.AF_INET6) for each in interface if each.family == kind]
    return [*named, *addresses_of(socket.gethostname()), "127.0.0.1"][0]


@contextlib.contextmanager
def without_gloo_greetings() -> Iterator[None]:
    """In torch 2.9, gloo prints a line on every rank for every group that is made."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
