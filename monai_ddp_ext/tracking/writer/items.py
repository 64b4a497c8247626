"""A run's tags, parameters, datasets and artifacts, one by one: each can fail on its own."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from monai_ddp_ext.tracking.writer.set_aside import item_name
from monai_ddp_ext.tracking.writer.spool import Batch


class Item(NamedTuple):
    name: str
    content: Batch

    @property
    def has_nul(self) -> bool:
        return "\\u0000" in json.dumps(vars(self.content))


def items_of(batch: Batch) -> Iterator[Item]:
    """Artifacts come last, since they take longest."""
    for key, value in batch.params.items():
        yield Item(item_name("parameter", key), Batch(params={key: value}))
    for key, value in batch.tags.items():
        yield Item(item_name("tag", key), Batch(tags={key: value}))
    for dataset in batch.datasets:
        yield Item(item_name("dataset", dataset["name"]), Batch(datasets=[dataset]))
    for path in batch.artifacts:
        yield Item(item_name("artifact", path), Batch(artifacts=[path]))


def send(client: Any, run_id: str, batch: Batch) -> None:
    """All but the batch's points."""
    from mlflow.entities import Dataset, DatasetInput, Param, RunTag

    params = [Param(key, value) for key, value in batch.params.items()]
    tags = [RunTag(key, value) for key, value in batch.tags.items()]
    if params or tags:
        client.log_batch(run_id, params=params, tags=tags, synchronous=True)
    for dataset in batch.datasets:
        client.log_inputs(run_id, [DatasetInput(Dataset(**dataset))])
    for path in batch.artifacts:
        open(path, "rb").close()  # MLflow would not say which end failed, and would upload a folder.
        client.log_artifact(run_id, path)
