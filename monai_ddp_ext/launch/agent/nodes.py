"""Keep the nodes of one attempt informed of each other, through the rendezvous store."""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

from monai_ddp_ext.launch.protocol import Message

_PERIOD = 0.25
# Seconds after which a node is lost.
SILENCE_AFTER_FAILURE, SILENCE_WHILE_HEALTHY = 6.0, 30.0


class Nodes:
    """Publishes this node's state, and holds the others' latest. A call to a lost store can block, hence the thread."""

    def __init__(self, store: Any, node: int, count: int, state: Message, count_waiting: Callable[[], int]) -> None:
        self.state = state
        self.others: dict[int, Message] = {other: {} for other in range(count) if other != node}
        self.newcomers = 0
        self.store_is_gone = False
        self._store, self._node, self._count_waiting = store, node, count_waiting
        self._heard = dict.fromkeys(self.others, time.monotonic())
        self._published: Message = {}
        self._exchanged = time.monotonic()
        self._closed = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()

    def publish(self, **changes: Any) -> None:
        self.state.update(changes)
        self._wake.set()

    def silent(self, seconds: float) -> list[int]:
        """The nodes that have not published their final records, and have left or been silent for `seconds`."""
        now = time.monotonic()
        return [
            node
            for node, state in self.others.items()
            if "records" not in state
            and (self.store_is_gone or state.get("has_left") or now - self._heard[node] > seconds)
        ]

    def has_all_records(self, silence: float) -> bool:
        """Whether every node has published its final records, or is lost."""
        return sum("records" not in state for state in self.others.values()) == len(self.silent(silence))

    def has_store(self, within: float) -> bool:
        return not self.store_is_gone and time.monotonic() - self._exchanged < within

    def reset_timers(self) -> None:
        self._heard = dict.fromkeys(self.others, time.monotonic())

    def leave(self) -> None:
        """Publish that this node is leaving, and stop publishing."""
        self.publish(has_left=True)
        self._thread.join(timeout=0.5)

    def close(self, lost: list[int]) -> None:
        """Wait until the other nodes have read our final state, since this process may host the store."""
        self.publish(has_read_all=True)
        deadline = time.monotonic() + 2
        while self.others and not self.store_is_gone and time.monotonic() < deadline:
            theirs = [state for node, state in self.others.items() if node not in lost]
            if all(state.get("has_read_all") for state in (self._published, *theirs)):
                break
            time.sleep(0.02)
        self._closed = True

    def _exchange(self) -> None:
        tick = 0
        try:
            while not self._closed:
                self._wake.clear()
                tick, state = tick + 1, self.state.copy()
                if self.others:
                    self._store.set(f"node/{self._node}", json.dumps({**state, "tick": tick}))
                    self._published = state
                if state.get("has_left"):
                    return
                for node, known in self.others.items():
                    if known or self._store.check([f"node/{node}"]):
                        self.others[node] = json.loads(self._store.get(f"node/{node}"))
                        if self.others[node]["tick"] != known.get("tick"):
                            self._heard[node] = time.monotonic()
                self.newcomers = self._count_waiting()
                self._exchanged = time.monotonic()
                self._wake.wait(_PERIOD if self.others else 1)
        except Exception:  # each rendezvous back end has errors of its own
            self.store_is_gone = True
