"""Serving a kept version."""

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.publishing.index import Index, Version
from monai_ddp_ext.publishing.stats import read_stats, with_served_score, write_stats
from monai_ddp_ext.publishing.store import ModelStore, sha256_of


def restore(store: ModelStore, number: int | None = None) -> tuple[Version, Version | None]:
    """Serve that version, or the one served before this one. Returns it, and the one that was served until now."""
    try:
        with store.locked() as index:
            served = store.served_version(index)
            store.save(index)
            version = _choose(store, index, served, number)
            if served and served.number == version.number:
                return version, served
            if served:
                index.reject(served.sha256)
            store.serve(index, version, is_restore=True)
            if index.stats and (path := store.served.parent / index.stats).exists():
                write_stats(path, with_served_score(read_stats(path), version.metric, version.score))
            return version, served
    except OSError as failure:
        raise UsageError(
            f"Cannot restore a version of {store.served}: {failure.strerror}. "
            "Try again, as the user that runs the server and with free space on that disk."
        ) from None


def _choose(store: ModelStore, index: Index, served: Version | None, number: int | None) -> Version:
    kept = f"Kept versions: {', '.join(str(version.number) for version in index.versions) or 'none'}."
    version = index.served_before(served.number if served else None) if number is None else index.get(number)
    if version is None and number is None:
        raise UsageError(f"No other version was served before this one, so name a version. {kept}")
    if version is None:
        raise UsageError(f"There is no version {number}. {kept}")
    if not version.finite:
        raise UsageError(f"Version {version.number} has NaN or infinite weights, so it is never served. {kept}")
    if sha256_of(store.path(version)) != version.sha256:
        raise UsageError(f"{store.path(version)} is missing or damaged. Restore another version. {kept}")
    return version
