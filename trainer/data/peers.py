"""Divides remote shards among the nodes. Each shard has one owner, which downloads it and serves the other nodes.

Only the speed depends on this: a node that cannot reach its peer reads the store itself.
"""

import contextlib
import functools
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import TypeVar

from trainer.data.loader import start_worker
from trainer.data.processes import FORK, may_fork, outcome_from, send_outcome
from trainer.data.settings import DataConfig
from trainer.distributed.network import own_address
from trainer.distributed.world import World

T = TypeVar("T")
Peer = tuple[str, int, bytes]
"""A node's address and port, and the key that admits this run's processes."""
_CONNECT_SECONDS = 20.0
_BROKEN = (OSError, EOFError, AuthenticationError)
_owners: list[Peer | None] = [None]
"""One for each node, with None for this one."""
log = logging.getLogger(__name__)


@contextlib.contextmanager
def sharing_downloads(world: World, config: DataConfig) -> Iterator[None]:
    """Every rank enters it, before the data is opened."""
    with contextlib.ExitStack() as stack:
        own = world.from_node_main(lambda: stack.enter_context(_server(config)))
        _owners[:] = [None if peer == own else peer for peer in dict.fromkeys(world.gather(own))]
        stack.callback(_owners.__setitem__, slice(None), [None])
        yield


def is_own(shard: int) -> bool:
    return _owners[shard % len(_owners)] is None


def on_owner(shard: int, job: Callable[[DataConfig], T], config: DataConfig) -> T:
    """Runs `job` on the node that owns the shard of that number, with that node's cache."""
    node = shard % len(_owners)
    peer = _owners[node]
    if peer:
        try:
            connection = _connection(peer, os.getpid(), threading.get_ident())
            connection.send((job, config))
            return outcome_from(connection)
        except _BROKEN as error:
            log.warning("The node at %s does not answer (%r), so this one downloads its shards too.", peer[0], error)
            _owners[node] = None
    return job(config)


@functools.cache
def _connection(peer: Peer, process: int, thread: int) -> Connection:
    connection = _without_delay(socket.create_connection(peer[:2], _CONNECT_SECONDS))
    if not connection.poll(_CONNECT_SECONDS):
        raise TimeoutError
    answer_challenge(connection, peer[2])
    deliver_challenge(connection, peer[2])
    return connection


def _without_delay(opened: socket.socket) -> Connection:
    opened.setblocking(True)
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Connection(opened.detach())


@contextlib.contextmanager
def _server(config: DataConfig) -> Iterator[Peer]:
    address, key = own_address(), secrets.token_bytes(32)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN) as listener:
        port = listener.getsockname()[1]
        process = FORK.Process(target=_serve, args=(listener, key, config.cache_dir), daemon=True)
        process.start()
    try:
        yield address, port, key
    finally:
        process.kill()
        process.join()


def _serve(listener: socket.socket, key: bytes, cache_dir: str | None) -> None:
    def answer(connection: Connection) -> None:
        may_fork.set(False)
        with connection, contextlib.suppress(*_BROKEN):
            deliver_challenge(connection, key)  # before anything is unpickled
            answer_challenge(connection, key)
            while True:
                job, config = connection.recv()
                send_outcome(functools.partial(job, replace(config, cache_dir=cache_dir)), connection)

    start_worker(0)
    while True:
        threading.Thread(target=answer, args=[_without_delay(listener.accept()[0])], daemon=True).start()
