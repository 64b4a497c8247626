"""Find or create the MLflow run that a spool goes to."""

import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from monai_ddp_ext.tracking.writer.failures import RunBlocked, brief, error_code, is_refusal
from monai_ddp_ext.tracking.writer.set_aside import SetAside, item_name, shortened
from monai_ddp_ext.tracking.writer.spool import Batch, Header, Spool
from monai_ddp_ext.tracking.writer.store import add_experiment

logger = logging.getLogger(__name__)

T = TypeVar("T")

RUN_TAG = "monai_ddp.run"
_MAX_NAME = 250  # the narrowest column that MLflow has for a name


def find_run(client: Any, run_id: str | None) -> Any:
    """None if it has been deleted."""
    try:
        run = client.get_run(run_id)
    except Exception as error:
        if error_code(error) == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    return run if run.info.lifecycle_stage == "active" else None


def open_run(client: Any, spool: Spool, header: Header, doubt: bool, aside: SetAside) -> Any:
    """`doubt` says that the run may have been created, though the spool lacks its ID."""
    run = find_run(client, header.run_id) if header.run_id else None
    if run is None:
        experiment_id = _under_name("experiment name", header.experiment, partial(_experiment, client, header), aside)
        if (doubt or header.continued) and not header.run_id:
            run = next(iter(client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{header.token}'")), None)
        if run is None:
            if header.run_id:
                logger.warning("MLflow run '%s' was deleted. Logging goes on in a new one.", header.name)
                spool.update(run_id=None)
            create = partial(client.create_run, experiment_id, header.started, {RUN_TAG: header.token})
            run = _under_name("run name", header.name, create, aside)
        spool.update(run_id=run.info.run_id)
    if run.info.status != "RUNNING" and header.continued and not header.status:
        client.update_run(run.info.run_id, status="RUNNING")
        run = client.get_run(run.info.run_id)
    return run


def _under_name(kind: str, name: str, create: Callable[[str], T], aside: SetAside) -> T:
    """A name that the store refuses must not cost the run its points, so a plain one takes its place."""
    text = re.sub("[\0\ud800-\udfff]", "_", name)
    plain = shortened(text, _MAX_NAME)
    # Such a name is not even tried: a server gives no reason for refusing it, and a file store keeps half a run.
    reason = "it holds a NUL, or bytes that are not text"
    if text == name:
        try:
            return create(name)
        except Exception as error:
            if plain == name or not is_refusal(error):
                raise
            reason = brief(error)
    created = create(plain)
    aside.add(item_name(kind, name), f"{reason.rstrip('.')}; a plainer one is used", Batch(tags={kind: name}))
    return created


def _experiment(client: Any, header: Header, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None and header.artifact_location is None:
        add_experiment(header.uri, name)
        experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return str(client.create_experiment(name, header.artifact_location))
        except Exception:
            # Another training may have made it in the meantime.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise RunBlocked(f"experiment '{name}' is deleted; restore it, or choose another name")
    return str(experiment.experiment_id)
