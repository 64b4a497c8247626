"""Summaries of many files, from the cache or read in parallel."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import psutil

from monai_ddp_ext.data.check.files.cache import SummaryCache, file_stamp
from monai_ddp_ext.data.check.files.formats import format_of, visible_names
from monai_ddp_ext.data.check.files.summary import FileSummary, Summaries

Progress = Callable[[int, int], None]
"""Called with the files read and the files to read, first with 0, and in the caller's thread."""

_MOST_THREADS = 4  # Each can hold a volume.


def scan(files: Iterable[tuple[str, bool]], threads: int | None, progress: Progress | None) -> tuple[Summaries, int]:
    """For each path and whether it is a label. Also how many came from the cache."""
    cache, cached = SummaryCache(), 0
    summaries: Summaries = {}
    unread = {}
    for file in dict.fromkeys(files):
        try:
            stamp = file_stamp(file[0])
            if summary := cache.get(*file, stamp):
                cached += 1
            elif not (summary := _without_reading(file[0])) and (file_format := format_of(*file)):
                unread[file] = file_format, stamp
        except (OSError, ValueError) as error:
            summary = _inaccessible(file[0], error)
        summaries[file] = summary or FileSummary()
    if not unread:
        return summaries, cached

    progress = progress or (lambda done, total: None)
    progress(0, len(unread))
    from monai_ddp_ext.data.check.files.reading import read_file  # It imports MONAI, which takes seconds.

    pool = ThreadPoolExecutor(threads or min(psutil.cpu_count() or 1, _MOST_THREADS))
    try:
        reads = {file: pool.submit(read_file, file[0], found[0], file[1]) for file, found in unread.items()}
        for done, (file, read) in enumerate(reads.items(), 1):
            try:
                summaries[file] = read.result()
            except (OSError, MemoryError) as error:
                summaries[file] = _inaccessible(file[0], error)
            else:
                if not summaries[file].package:
                    cache.put(*file, unread[file][1], summaries[file])
            progress(done, len(unread))
    finally:
        pool.shutdown(cancel_futures=True)
        cache.save()
    return summaries, cached


def _without_reading(path: str) -> FileSummary | None:
    if os.path.isdir(path):
        return None if visible_names(path) else FileSummary(damage="the folder is empty")
    if not os.path.getsize(path):
        return FileSummary(damage="the file is empty (0 bytes)")
    return None if os.access(path, os.R_OK) else FileSummary(damage="the file cannot be opened (Permission denied)")


def _inaccessible(path: str, error: Exception) -> FileSummary:
    if not isinstance(error, PermissionError) and not os.path.exists(path):
        return FileSummary(missing=True)
    reason = "it does not fit in memory" if isinstance(error, MemoryError) else getattr(error, "strerror", error)
    return FileSummary(damage=f"the file cannot be opened ({reason})")
