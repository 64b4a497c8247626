"""The end of an attempt on several nodes: every node gets every rank's record, so all reach the same verdict."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from monai_ddp_ext.diagnose.job.records import Ending, Outcome, WorkerRecord
from monai_ddp_ext.launch.agent.nodes import SILENCE_AFTER_FAILURE, SILENCE_WHILE_HEALTHY, Nodes

if TYPE_CHECKING:
    from monai_ddp_ext.launch.agent.elastic import Elastic


def with_other_nodes(
    elastic: "Elastic", nodes: Nodes, ending: Ending, records: list[WorkerRecord], stop_signal: Callable[[], int | None]
) -> Outcome:
    """`ending` and `records` are this node's, and have been published."""
    silence = SILENCE_WHILE_HEALTHY if ending.kind == "finished" else SILENCE_AFTER_FAILURE
    while ending.kind != "stopped":
        if number := stop_signal():
            ending = Ending("stopped", signal=number)
        if nodes.has_all_records(silence):
            break
        time.sleep(0.1)

    endings, lost = {elastic.node: ending}, []
    for node, state in list(nodes.others.items()):
        if "ending" in state:
            endings[node] = Ending.from_dict(state["ending"])
        if "records" in state:
            records += map(WorkerRecord.from_dict, state["records"])
        elif ending.kind != "stopped":
            lost.append(node)
            records += (replace(WorkerRecord.from_dict(each), lost=True) for each in state.get("workers", ()))
    has_store = nodes.has_store(SILENCE_AFTER_FAILURE / 2)
    nodes.close(lost)
    gone = {*lost, *(node for node, each in endings.items() if each.kind == "stopped")}
    if all(each.kind != "regrouped" for each in endings.values()):
        gone |= {node for node, state in nodes.others.items() if not state.get("may_restart")}
    enough = not elastic.is_static and elastic.nodes - len(gone) >= elastic.min_nodes
    return Outcome(
        sorted(records, key=lambda record: record.rank),
        [endings.get(node, Ending("followed")) for node in range(elastic.nodes)],
        elastic.node,
        lost,
        can_rendezvous_again=not gone or (enough and has_store),
    )
