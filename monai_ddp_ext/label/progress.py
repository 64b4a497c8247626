"""A training's progress in the server: the route that serves its page, and the figures for `train_stats`."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from monailabel.config import settings
from monailabel.interfaces.utils.app import apps
from monailabel.utils.async_tasks.utils import tasks

from monai_ddp_ext.compat import monailabel as label_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.status import words
from monai_ddp_ext.status.files import find_statuses
from monai_ddp_ext.status.page import render, render_request

_ROUTE = "/train/{model}/progress"


def serve_pages() -> None:
    """In a server, add the route, with the login and the role of `GET /train`."""
    server = getattr(sys.modules.get("monailabel.app"), "app", None)
    if server is None or getattr(server.state, "ddp_ext_pages", False):
        return
    from fastapi import Depends
    from fastapi.responses import HTMLResponse
    from monailabel.endpoints.user.auth import RBAC

    server.state.ddp_ext_pages = True
    server.add_api_route(
        settings.MONAI_LABEL_API_STR + _ROUTE,
        _page,
        dependencies=[Depends(RBAC(settings.MONAI_LABEL_AUTH_ROLE_USER))],
        response_class=HTMLResponse,
        tags=["Train"],
        summary="Show the progress of a model's latest training",
    )


def _page(model: str) -> str:
    from fastapi import HTTPException

    ours = {name: task for name, task in _trainers().items() if hasattr(task, "_ddp_folder")}
    if model not in ours:
        raise HTTPException(404, f"There is no page for this model. Models with one: {', '.join(ours)}.")
    status, asked = _latest(ours[model]), _last_request(ours[model])
    if asked and _has_no_status(asked, status):
        return render_request(model, _error(asked))
    if not status:
        raise HTTPException(404, "This model has not been trained here yet.")
    return render(status)


def _trainers() -> dict[str, Any]:
    running = (app for app in list(apps.values()) if label_compat.PAGES.available(app))
    return {name: task for app in running for name, task in app._trainers.items()}


def _latest(task: Any) -> dict[str, Any] | None:
    with suppress(UsageError):
        return next(iter(find_statuses(task._ddp_folder())), None)
    return None


def with_progress(task: Any, stats: Mapping[str, Any]) -> dict[str, Any]:
    """`stats` change only after a validation. 3D Slicer's bar is `epoch` over `total_epochs`, until a `total_time`."""
    status, asked = _latest(task), _last_request(task)
    unfinished = {name: value for name, value in stats.items() if name != "total_time"}
    if asked and _has_no_status(asked, status):
        if (error := _error(asked)) is None:
            return unfinished | _progress("running", 0, _epochs(task, asked))
        return unfinished | _progress("failed", 0, _epochs(task, asked)) | {"cause": None, "error": error}
    if status is None:
        return dict(stats)
    done = max(status["epoch"] - (status["step"] != status["steps"]), 0)
    ours = _progress(status["status"], done, status["epochs"] or _epochs(task, asked))
    if "best_metric" not in stats and (score := _served_score(status)) is not None:
        ours["best_metric"] = score
    if status["status"] == "finished":
        return {"total_time": str(timedelta(seconds=int(status["updated"] - status["started"]))), **ours, **stats}
    if lines := words.failure(status):
        ours |= {"cause": (status["failure"] or {}).get("cause"), "error": "\n".join(filter(None, lines))}
    return unfinished | ours


def _has_no_status(asked: Mapping[str, Any], latest: Mapping[str, Any] | None) -> bool:
    """The training process writes none until it has loaded the app and accepted the request."""
    is_own = latest and latest["updated"] >= datetime.fromisoformat(asked["start_ts"]).timestamp() + 1
    return asked["status"] in ("SUBMITTED", "RUNNING", "ERROR") and not is_own


def _error(asked: Mapping[str, Any]) -> str | None:
    return "\n".join(list(asked.get("details", ()))[-1:]) if asked["status"] == "ERROR" else None


def _progress(word: str, done: int, epochs: int) -> dict[str, Any]:
    return {"status": word, "epoch": done, "current_epoch": done, "total_epochs": epochs}


def _served_score(status: Mapping[str, Any]) -> float | None:
    rounds = status.get("model", {}).get("rounds", ())
    return next((each["score"] for each in rounds if each["state"] == "served"), None)


def _last_request(task: Any) -> Mapping[str, Any] | None:
    """The one that runs, or else the latest."""
    names = [name for name, each in _trainers().items() if each is task]
    asked = [each for each in tasks("train") if each["request"].get("model") in names]
    return next((each for each in asked if each["status"] == "RUNNING"), asked[-1] if asked else None)


def _epochs(task: Any, asked: Mapping[str, Any] | None) -> int:
    epochs = str((asked["request"] if asked else {}).get("max_epochs") or task.config().get("max_epochs")).strip()
    return int(epochs) if epochs.isdecimal() else 1
