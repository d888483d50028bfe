"""Makes sharded state whole when it is pickled, on whichever ranks do that.

The transformers Trainer saves on rank 0 alone, so this cannot be a collective. Each rank has a thread that
watches the job's store for requests, and sends its shards over a gloo connection made for the one request.
The thread outlasts its optimizer, and delays the process's exit, until the other ranks are done with theirs,
or wait in a collective that this one will never join.

A request names a version of the state, so a file never mixes two. Ranks synchronize before each step, so
none gets ahead of one that is saving. One that is behind is asked again.
"""

from __future__ import annotations

import json
import logging
import sys
import threading
import time
import weakref
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from ..functional.dispatch import reports_out_of_memory
from . import shards
from .signals import uninterrupted

PATIENCE = timedelta(minutes=10)  # NCCL's default for a collective.
_GRACE = timedelta(seconds=30)  # To connect, and for a process that has failed to exit.
_POLL_SECONDS = 0.1

Entries = Mapping[int, Mapping[str, Any]]  # The state, by each parameter's position.
Version = tuple[int, int]  # The steps, and the loads since the last.
Name = tuple[int, str, int]  # A position, a key, and a step count, in case one rank's step failed.


def _polls(patience: timedelta) -> Iterator[None]:
    deadline = time.monotonic() + patience.total_seconds()
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL_SECONDS)


def _named(entries: Entries) -> Iterator[tuple[Name, Tensor]]:
    for position, entry in entries.items():
        for key, value in list(entry.items()):
            if shards.is_distributed(value):
                yield (position, key, int(entry["step"])), value


def _connection(store: Any, request: str, side: int) -> Any:
    """This group is not registered with torch, so `destroy_process_group` leaves it alone."""
    return dist.ProcessGroupGloo(dist.PrefixStore(request, store), side, 2, _GRACE)


class _Server(threading.Thread):
    """Answers the other `ranks`, which hold the other shards of some tensors."""

    def __init__(self, owner: Peers, sharding: shards.Sharding, store: Any) -> None:
        super().__init__(name="CPUAdamW shards", daemon=False)
        self._owner, self._versions = weakref.ref(owner), owner.versions
        self._ranks, self._rank = shards.ranks_of(sharding), dist.get_rank()
        self._groups: list[Any] = [dist.group.WORLD, *sharding.mesh.get_all_groups()]
        self._collectives = 0
        # A client makes one call at a time, and the main thread's may block, so this thread has a clone.
        # The original is kept too, since on rank 0 it may own the server.
        self._store, self._main_store = store.clone(), store
        self._answered = 0

    def run(self) -> None:
        with suppress(RuntimeError):  # The process that hosted the store has exited.
            while self._is_in_use():
                self._wait()
            self._store.set(f"done/{self._rank}", "")
            self._outlast("done")
            self._store.set(f"gone/{self._rank}", "")
            if self._rank == 0 and self._all_are("done"):  # It may hold the store that the others still poll.
                self._outlast("gone")

    def _is_in_use(self) -> bool:
        return self._owner() is not None and threading.main_thread().is_alive()

    def _all_are(self, what: str) -> bool:
        return self._store.check([f"{what}/{rank}" for rank in self._ranks])

    def _outlast(self, what: str) -> None:
        while threading.main_thread().is_alive() and not self._all_are(what):
            self._wait()
        if self._serve_until(lambda: self._all_are(what), _GRACE) or hasattr(sys, "last_value"):
            return  # An uncaught error sets sys.last_value.
        logging.getLogger(__name__).warning(
            f"CPUAdamW: rank {self._rank} waits up to {PATIENCE} to exit, in case another saves its shards"
        )
        self._serve_until(lambda: self._all_are(what) or self._is_waited_for(), PATIENCE)

    def _serve_until(self, is_over: Callable[[], bool], patience: timedelta) -> bool:
        for _ in _polls(patience):
            if is_over():
                return True
            self._answer()
        return False

    def _publish_collectives(self) -> None:
        """Writes to the store how many collectives this rank has started."""
        started = 0
        for group in self._groups:
            with suppress(RuntimeError):  # MPI does not count.
                started += group._get_sequence_number_for_group()
        if started != self._collectives:
            self._store.add(f"collectives/{self._rank}", started - self._collectives)
            self._collectives = started

    def _is_waited_for(self) -> bool:
        """Whether another rank waits in a collective that we never joined. Only our exit will release it."""
        self._publish_collectives()
        return any(self._store.add(f"collectives/{rank}", 0) > self._collectives for rank in self._ranks)

    def _wait(self) -> None:
        self._publish_collectives()
        self._answer()
        time.sleep(_POLL_SECONDS)

    def _answer(self) -> None:
        request = f"request/{self._rank}/{self._answered + 1}"
        if not self._store.check([request]):
            return
        self._answered += 1
        wanted, names = json.loads(self._store.get(request))
        is_in_use, versions, version = self._is_in_use(), dict(self._versions), tuple(wanted)
        held = dict(_named(versions.get(version, {})))
        tensors: list[Any] = [held.get(tuple(name)) for name in names]
        if any(tensor is None for tensor in tensors):
            is_behind = is_in_use and all(each < version for each in versions)
            self._store.set(f"{request}/answer", json.dumps("behind" if is_behind else "lacking"))
            return
        self._store.set(f"{request}/answer", json.dumps(list(map(shards.offsets_and_sizes, tensors))))
        with suppress(RuntimeError):  # The rank that asked has the error too, or has given up.
            connection = _connection(self._store, request, 1)
            for part in map(shards.local_part, tensors):
                if part.numel():
                    connection.send([part], 0, 0).wait(PATIENCE)


def _ask(store: Any, rank: int, version: Version, names: list[Name]) -> tuple[str, list[Any]]:
    """The request that `rank` accepted, and where its shards go."""
    request = ""

    def post() -> None:
        nonlocal request
        request = f"request/{rank}/{store.add(f'requests/{rank}', 1)}"
        store.set(request, json.dumps([version, names]))

    for _ in _polls(PATIENCE):
        if not request:
            uninterrupted(post)  # A number with no request would block those after it.
        elif store.check([f"{request}/answer"]):
            answer = json.loads(store.get(f"{request}/answer"))
            if answer == "lacking":
                raise RuntimeError("it does not hold the same step; every rank must step and load alike")
            if answer != "behind":
                return request, answer
            request = ""
        elif store.check([f"gone/{rank}"]):
            raise RuntimeError("it has exited")
    raise RuntimeError(f"it did not offer this step's state in {PATIENCE.total_seconds():g} seconds")


def _box(whole: Tensor, offsets: Iterable[int], sizes: Iterable[int]) -> Tensor:
    return whole[tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))]


def _fetch(store: Any, rank: int, version: Version, wholes: Mapping[Name, Tensor]) -> None:
    try:
        request, boxes = _ask(store, rank, version, list(wholes))
        connection = _connection(store, request, 0)
        for whole, box in zip(wholes.values(), boxes):
            if (target := _box(whole, *box)).numel():
                part = target.contiguous()
                connection.recv([part], 1, 0).wait(PATIENCE)
                target.copy_(part)
    except RuntimeError as error:
        raise RuntimeError(f"CPUAdamW: cannot save rank {rank}'s part of the state: {error}") from error


class Peers:
    """One optimizer's link to its counterparts on other ranks. It does nothing unless state is sharded."""

    def __init__(self) -> None:
        self.versions: dict[Version, Entries] = {}
        self._steps = self._loads = 0
        self._stores: dict[tuple[int, ...], Any] = {}
        self._lock = threading.RLock()  # Another thread may save, or a signal's handler.

    @contextmanager
    def stepping(self, shardings: Mapping[shards.Sharding, Any], optimizer: Any) -> Iterator[None]:
        with self._lock:
            for sharding, device in shardings.items():
                shards.sum_over_ranks(0.0, sharding, device)
            self.versions.clear()
            self._steps, self._loads = self._steps + 1, 0
            try:
                yield
            finally:
                self._publish(optimizer)

    def loaded(self, optimizer: Any) -> None:
        """The version before stays until the next step, for a rank that is still saving it."""
        with self._lock:
            self.versions.pop((self._steps, self._loads - 1), None)
            self._loads += 1
            self._publish(optimizer)

    def _publish(self, optimizer: Any) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        entries = {position: optimizer.state.get(param, {}) for position, param in enumerate(params)}
        if not (shardings := dict.fromkeys(shards.sharding_of(tensor) for _, tensor in _named(entries))):
            return
        self.versions[self._steps, self._loads] = entries
        self.link(shardings)

    def link(self, shardings: Iterable[shards.Sharding]) -> None:
        for sharding in shardings:
            ranks = shards.ranks_of(sharding)
            if len(ranks) > 1 and ranks not in self._stores:
                # The ranks make their sharded optimizers in the same order, so a count names this one.
                store, name = dist.distributed_c10d._get_default_store(), zlib.crc32(repr(ranks).encode())
                count = store.add(f"lanewise/{name}/optimizers/{dist.get_rank()}", 1)
                self._stores[ranks] = dist.PrefixStore(f"lanewise/{name}/{count}", store)
                _Server(self, sharding, self._stores[ranks]).start()

    @reports_out_of_memory
    def gathered(self, state: Mapping[Any, Mapping[str, Any]]) -> list[tuple[Any, dict[str, Any]]]:
        """The items of a state dict's "state", with a whole plain tensor for each DTensor."""
        with self._lock, torch.no_grad():
            held = {
                id(value): (version, name)
                for version, entries in self.versions.items()
                for name, value in _named(entries)
            }
            wanted: dict[tuple[shards.Sharding, Version], dict[Name, Tensor]] = defaultdict(dict)

            def whole(value: Any) -> Any:
                if not shards.is_distributed(value):
                    return value
                if id(value) not in held:
                    raise RuntimeError(
                        "CPUAdamW: cannot gather a state dict whose shards are no longer the optimizer's; "
                        "save a new state_dict(), or use torch.distributed.checkpoint"
                    )
                version, name = held[id(value)]
                tensor = torch.empty(value.shape, dtype=value.dtype, device="cpu")
                _box(tensor, *shards.offsets_and_sizes(value)).copy_(shards.local_part(value))
                wanted[shards.sharding_of(value), version][name] = tensor
                return tensor

            items = [(key, {name: whole(x) for name, x in entry.items()}) for key, entry in state.items()]
            for (sharding, version), wholes in wanted.items():
                ranks = shards.ranks_of(sharding)
                for rank in set(ranks) - {shards.own_rank(sharding)}:
                    _fetch(self._stores[ranks], rank, version, wholes)
            return items


class ShardedState(dict[Any, Any]):
    """The "state" of a state dict that has DTensors. Pickled or deep-copied, it has whole tensors."""

    peers: Peers | None = None  # A dict that was rebuilt from its items has none.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        items = self.items() if self.peers is None else self.peers.gathered(self)
        return OrderedDict, (), None, None, iter(items)  # `weights_only` does not let a reduce call `dict`.


# Without this, tree_map would take it for a leaf.
register_pytree_node(
    ShardedState, lambda x: (list(x.values()), list(x)), lambda xs, keys: dict(zip(keys, xs))
)
