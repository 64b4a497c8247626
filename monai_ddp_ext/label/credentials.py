"""`GET /info` shows every client the server's tracking URI, and 3D Slicer sends it back in each train request."""

from typing import Any

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.redaction import MASK, redact_uri, remember

_KEY = "tracking_uri"


def with_masked_uri(info: dict[str, Any]) -> dict[str, Any]:
    config = info.get("config") or {}
    if isinstance(uri := config.get(_KEY), str) and remember(uri):
        return {**info, "config": {**config, _KEY: redact_uri(uri)}}
    return info


def without_masked_uri(request: dict[str, Any], own: str | None) -> dict[str, Any]:
    """Put the task's `own` URI back for the masked one. It is never sent to a server that the request chose."""
    asked = str(request.get(_KEY) or "").strip()
    remember(asked)
    remember(own := str(own or ""))
    if f"{MASK}@" not in asked and f"={MASK}" not in asked:
        return request
    if asked != redact_uri(own).strip():
        raise UsageError(
            f"The request's tracking_uri, {asked}, has {MASK} for its password, and is not the server's own. "
            "Write the password out, or leave tracking_uri as it was."
        )
    return {**request, _KEY: own}
