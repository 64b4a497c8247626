"""Telling whether files have changed, wherever they were copied to, without reading a whole dataset."""

import os
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

BYTES_READ = 2 << 30
FILES_OPENED = 20_000
_BLOCK = 1 << 16
_GZIP_TRAILER = 8  # the checksum and the length of all that the file holds


def file_checksums(paths: Collection[str]) -> dict[str, str]:
    """For those that can be read. Small files, as labels are, are read whole, and large ones in spread blocks."""
    with ThreadPoolExecutor(8) as pool:  # On a network file system, most of the time is spent waiting.
        sizes = {path: size for path, size in zip(paths, pool.map(_size, paths), strict=True) if size is not None}
        if len(sizes) > FILES_OPENED:
            return {path: str(size) for path, size in sizes.items()}
        limit = _bytes_for_each([size for path, size in sizes.items() if not _is_gzip(path)])
        found = pool.map(lambda path: _checksum(path, sizes[path], limit), sizes)
        return {path: checksum for path, checksum in zip(sizes, found, strict=True) if checksum}


def _size(path: str) -> int | None:
    with suppress(OSError, ValueError):
        return 0 if os.path.isdir(path) else os.path.getsize(path) if os.path.isfile(path) else None
    return None


def _is_gzip(path: str) -> bool:
    return path.lower().endswith(".gz")


def _bytes_for_each(sizes: list[int]) -> int:
    """The most that may be read of one file, for all to stay within `BYTES_READ`."""
    left = BYTES_READ
    for done, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - done)):
            return share
        left -= size
    return BYTES_READ


def _checksum(path: str, size: int, limit: int) -> str | None:
    with suppress(OSError):
        if os.path.isdir(path):  # a DICOM series
            return str(sorted((entry.name, entry.stat().st_size) for entry in os.scandir(path) if entry.is_file()))
        with open(path, "rb") as file:
            if _is_gzip(path):
                file.seek(max(size - _GZIP_TRAILER, 0))
                return file.read().hex()
            total = 0
            for offset in range(0, size, _BLOCK * max(-(-size // limit), 1)):
                file.seek(offset)
                total = zlib.crc32(file.read(_BLOCK), total)
            return f"{size} {total}"
    return None
