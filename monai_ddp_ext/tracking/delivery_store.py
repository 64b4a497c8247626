"""Make a local store usable at the moment of logging, reading no old run unless the store has failed."""

from monai_ddp_ext.tracking.delivery_client import SQLITE, local_path


def usable_uri(uri: str, repair: bool = False) -> str:
    """The URI to log to: a new database gets its schema, and a refused file store moves into one."""
    path = local_path(uri)
    if path is None:
        return uri
    if uri.startswith(SQLITE) and path.exists():
        return uri
    from monai_ddp_ext.tracking.prepare import prepare_store

    return prepare_store(uri)
