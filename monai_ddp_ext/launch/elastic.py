"""All that we take from torch elastic: its flags, the rendezvous, ranks, variables and log files."""

import os
import socket
import uuid
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import IO, Any

from torch.distributed import PrefixStore, Store, TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters, registry

from monai_ddp_ext.errors import UsageError

Start = Callable[[int, Sequence[str], dict[str, str], IO[str] | None, IO[str] | None], Any]
"""Starts one worker from its local rank, command, environment and log files, and returns its `Popen`."""

_LOOPBACK = "127.0.0.1"
_TORCHRUNS_PORT = 29500
_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


class Elastic:
    """One node's part in a job, over all its attempts."""

    def __init__(self, flags: Sequence[str]) -> None:
        parser = torchrun.get_args_parser()
        parser.error = _refuse  # type: ignore[method-assign, assignment]
        args = parser.parse_args([*flags, "--nproc-per-node=1", "script"])
        try:
            self.min_nodes, max_nodes = torchrun.parse_min_max_nnodes(args.nnodes)
            self._wants_logs = bool(args.log_dir or args.logs_specs or args.local_ranks_filter)
            self._wants_logs |= (args.redirects, args.tee) != ("0", "0")
            if not self._wants_logs:
                args.log_dir = os.devnull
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
        self.meeting_place = self._config.rdzv_endpoint if max_nodes > 1 else None
        self._handler: RendezvousHandler | None = None
        self._own_store: Store | None = None
        self._agent: Any = None

    def meet(self, command: Sequence[str], workers: int, attempt: int) -> None:
        """Wait for the other nodes, and agree on ranks."""
        if self._is_alone:
            self._own_store, port = _serve_store(_LOOPBACK)
            self._handler = self._new_handler("static", f"{_LOOPBACK}:{port}", rank=0)
        elif self._handler is None:
            self._handler = self._new_handler(self._config.rdzv_backend, self._config.rdzv_endpoint)
        settings = {**vars(self._config), "local_world_size": workers, "rdzv_handler": self._handler}
        known = {field.name: settings[field.name] for field in fields(WorkerSpec) if field.name in settings}
        spec = WorkerSpec(**known, entrypoint=command[0], args=tuple(command[1:]))
        logs = self._config.logs_specs if self._wants_logs and self._config.logs_specs else _NoLogs()
        self._agent = _Agent(spec, logs, log_line_prefix_template=self._config.log_line_prefix_template)
        self._agent._remaining_restarts = spec.max_restarts - attempt
        # A static rendezvous has no rounds, and would hand out the keys of the last attempt.
        self._agent.prefix = f"attempt_{attempt}" if self.is_static else ""
        group = self._agent.get_worker_group()
        # With a shared store, nodes skip an exchange after their first round, and a newcomer waits for it in vain.
        os.environ[_OWN_STORE] = "1"
        self._agent._rendezvous(group)
        del os.environ[_OWN_STORE]
        self.node, self.nodes = group.group_rank, group.group_world_size
        self.store = PrefixStore(f"monai_ddp/{self._agent.prefix}", group.store)
        if not self._is_alone and (attempt > 0 or not self.is_static):
            self._renew_workers_store(group)

    def _renew_workers_store(self, group: Any) -> None:
        """Workers that found their predecessors' addresses in the store would try to connect to the dead."""
        if self.node == 0:
            host = group.master_addr if self.is_static else self._config.local_addr or socket.getfqdn()
            self._own_store, port = _serve_store("")
            self.store.set("workers_store", f"{host} {port}")
        group.master_addr, port_text = self.store.get("workers_store").decode().split()
        group.master_port = int(port_text)

    def _new_handler(self, backend: str, endpoint: str, **more: Any) -> RendezvousHandler:
        config = self._config
        nodes = (config.min_nodes, config.max_nodes)
        settings = {**config.rdzv_configs, **more}
        parameters = RendezvousParameters(backend, endpoint, config.run_id, *nodes, config.local_addr, **settings)
        try:
            return registry.get_rendezvous_handler(parameters)
        except ValueError as failure:
            raise UsageError(f"The rendezvous cannot be set up: {failure}") from None

    def start_workers(self, start: Start) -> None:
        def popen(handler: Any, args: Sequence[str], env: dict[str, str]) -> Any:
            env["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            return start(handler.local_rank_id, args, env, handler._stdout, handler._stderr)

        SubprocessHandler._popen = popen  # type: ignore[method-assign, assignment]
        self._agent._start_workers(self._agent.get_worker_group())

    def nodes_waiting(self) -> int:
        """Nodes that want to join a job with a range of sizes."""
        return self._handler.num_nodes_waiting() if self._handler else 0

    def flush_logs(self) -> None:
        for tail in self._agent._pcontext._tail_logs if self._agent._pcontext else ():
            tail.stop()

    def close(self) -> None:
        """Tell nodes that wait to join that the job is done."""
        if self._handler:
            self._handler.shutdown()


class _Agent(LocalElasticAgent):
    prefix = ""

    def _assign_worker_ranks(self, store: Store, *args: Any) -> Any:
        return super()._assign_worker_ranks(PrefixStore(self.prefix, store), *args)


class _NoLogs(LogsSpecs):
    """The default would leave a folder in /tmp for each job, and fail on a full disk."""

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        for env in envs.values():
            env["TORCHELASTIC_ERROR_FILE"] = os.devnull
        return LogsDest(dict.fromkeys(envs, ""), dict.fromkeys(envs, ""), error_files=dict.fromkeys(envs, os.devnull))

    @property
    def root_log_dir(self) -> str:
        return os.devnull


def _serve_store(interface: str) -> tuple[Store, int]:
    """A store on a free port, which is never let go between choosing and using it."""
    everywhere = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere else socket.AF_INET
    listener = socket.create_server((interface, 0), family=family, dualstack_ipv6=everywhere)
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    return TCPStore(_LOOPBACK, port, is_master=True, **options), port


def _refuse(message: str) -> None:
    raise UsageError(f"torchrun's flags are not right for the installed torch: {message}")
