"""What we take from torch elastic: its flags, its rendezvous and its variables.

Its agent is not used, as it can be driven one attempt at a time only through private methods.
"""

import os
import socket
import uuid
from collections.abc import Sequence
from typing import Any

from torch.distributed import PrefixStore, Store
from torch.distributed import run as torchrun
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters, registry

from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch.agent.torchrun_workers import Start, TorchrunWorkers
from monai_ddp_ext.launch.ranks import NodeRanks, worker_variables

_LOOPBACK = "127.0.0.1"
_TORCHRUNS_PORT = 29500
_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


class Elastic:
    """One node's part in a job, over all its attempts."""

    def __init__(self, flags: Sequence[str]) -> None:
        parser = torchrun.get_args_parser()
        parser.error = _refuse  # type: ignore[method-assign, assignment]
        parser.set_defaults(master_port=None)  # Older torch has 29500, on which two jobs would collide.
        args = parser.parse_args([*flags, "--nproc-per-node=1", "script"])
        try:
            self.min_nodes, max_nodes = torchrun.parse_min_max_nnodes(args.nnodes)
            if not 0 < self.min_nodes <= max_nodes:
                raise ValueError(f"--nnodes is {args.nnodes}, but min_nodes must be from 1 to max_nodes.")
            wants_logs = bool(args.log_dir or args.logs_specs or args.local_ranks_filter)
            wants_logs |= (args.redirects, args.tee) != ("0", "0")
            if not wants_logs:
                args.log_dir = os.devnull  # The default leaves a folder in /tmp, and fails on a full disk.
            has_address = args.rdzv_endpoint or args.master_port or args.rdzv_backend != "static"
            self._is_alone = args.standalone or (max_nodes == 1 and not has_address)
            args.master_port = args.master_port or _TORCHRUNS_PORT
            if self._is_alone and args.rdzv_id == "none":
                args.rdzv_id = str(uuid.uuid4())
            self._config, _, _ = torchrun.config_from_args(args)
        except (ValueError, AssertionError, RuntimeError, OSError) as failure:
            raise UsageError(f"torchrun's flags are not right: {failure}") from None
        if args.rdzv_backend == "static" and not self._is_alone and not 0 <= args.node_rank < max_nodes:
            raise UsageError(f"--node-rank is {args.node_rank}, but with {max_nodes} nodes it is 0 to {max_nodes - 1}.")
        if self._is_alone and max_nodes > 1:
            raise UsageError("--standalone is for one node. For several, give --rdzv-endpoint or --master-addr.")
        self.is_static = self._is_alone or args.rdzv_backend == "static"
        self.endpoint = self._config.rdzv_endpoint if max_nodes > 1 else None
        self.workers = TorchrunWorkers(self._config, wants_logs)
        self._handler: RendezvousHandler | None = None
        self._own_store: Store | None = None

    def rendezvous(self, workers: int, attempt: int) -> None:
        """Wait for the other nodes, and agree on ranks."""
        config = self._config
        if self._is_alone:
            store, port = _serve_store(_LOOPBACK)
            self._own_store, self.node, self.nodes, master = store, 0, 1, (_LOOPBACK, port)
        else:
            found = self._next_rendezvous()
            store, self.node, self.nodes = found.store, found.rank, found.world_size
            master = found.bootstrap_store_info.master_addr, found.bootstrap_store_info.master_port
        # A static rendezvous has no rounds, and would hand out the keys of the last attempt.
        self.store = PrefixStore(f"monai_ddp/{f'attempt_{attempt}' if self.is_static else ''}", store)
        if not self._is_alone and (attempt > 0 or not self.is_static):
            master = self._new_workers_store(master[0])
        self.store.set(f"workers/{self.node}", f"{workers} {config.role}")
        entries = [self.store.get(f"workers/{node}").decode().partition(" ") for node in range(self.nodes)]
        ranks = NodeRanks(self.node, [int(count) for count, _, _ in entries], [role for _, _, role in entries])
        self._variables = [
            {**variables, "TORCHELASTIC_USE_AGENT_STORE": "True"}
            for variables in worker_variables(ranks, master, config.run_id, attempt, config.max_restarts)
        ]

    def _next_rendezvous(self) -> Any:
        config = self._config
        if self._handler is None:
            place, nodes = (config.rdzv_backend, config.rdzv_endpoint), (config.min_nodes, config.max_nodes)
            parameters = RendezvousParameters(*place, config.run_id, *nodes, config.local_addr, **config.rdzv_configs)
            try:
                self._handler = registry.get_rendezvous_handler(parameters)
            except ValueError as failure:
                raise UsageError(f"The rendezvous cannot be set up: {failure}") from None
        # With a shared store, nodes skip an exchange after their first round, and a new node would wait for it forever.
        os.environ[_OWN_STORE] = "1"
        try:
            return self._handler.next_rendezvous()
        finally:
            del os.environ[_OWN_STORE]

    def _new_workers_store(self, static_host: str) -> tuple[str, int]:
        """Give the workers a new store. The old one holds the addresses of the previous attempt's dead workers."""
        if self.node == 0:
            host = static_host if self.is_static else self._config.local_addr or socket.getfqdn()
            self._own_store, port = _serve_store("")
            self.store.set("workers_store", f"{host} {port}")
        host, port_text = self.store.get("workers_store").decode().split()
        return host, int(port_text)

    def start_workers(self, command: Sequence[str], start: Start) -> None:
        self.workers.start(command, self._variables, start)

    def nodes_waiting(self) -> int:
        """Nodes that want to join a job with a range of sizes."""
        return self._handler.num_nodes_waiting() if self._handler else 0

    def close(self) -> None:
        """Tell nodes that wait to join that the job is done."""
        if self._handler:
            self._handler.shutdown()


def _serve_store(interface: str) -> tuple[Store, int]:
    """Start a store on a free port. The socket stays bound throughout, so no other process can take the port."""
    everywhere = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere else socket.AF_INET
    listener = socket.create_server((interface, 0), family=family, dualstack_ipv6=everywhere)
    port = listener.getsockname()[1]
    return torch_compat.serve_store(listener), port


def _refuse(message: str) -> None:
    raise UsageError(f"torchrun's flags are not right for the installed torch: {message}")
