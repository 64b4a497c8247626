"""The ranks of one node's workers, and the variables through which torchrun tells them."""

import os
from collections.abc import Sequence
from typing import NamedTuple


class NodeRanks(NamedTuple):
    """`workers` and `roles` have an entry for each node of the job."""

    node: int = 0
    workers: Sequence[int] = (1,)
    roles: Sequence[str] = ("default",)


def worker_variables(
    ranks: NodeRanks, master: tuple[str, int], run_id: str, attempt: int, max_restarts: int
) -> list[dict[str, str]]:
    """By local rank."""
    node, workers, roles = ranks
    in_role = [count * (role == roles[node]) for count, role in zip(workers, roles, strict=True)]
    shared = {
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": len(workers),
        "LOCAL_WORLD_SIZE": workers[node],
        "WORLD_SIZE": sum(workers),
        "ROLE_NAME": roles[node],
        "ROLE_WORLD_SIZE": sum(in_role),
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        "TORCHELASTIC_ERROR_FILE": os.devnull,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    first = {"LOCAL_RANK": 0, "RANK": sum(workers[:node]), "ROLE_RANK": sum(in_role[:node])}
    return [
        {name: str(value) for name, value in shared.items()} | {name: str(rank + local) for name, rank in first.items()}
        for local in range(workers[node])
    ]
