"""Copy a run's metric points into MLflow's `metrics` and `latest_metrics` tables."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, repeat

from monai_ddp_ext.errors import DDPExtError
from monai_ddp_ext.tracking.migrate.database import Database

# Step, timestamp, value and is_nan. The greatest such tuple is what MLflow shows as a metric's latest value.
Point = tuple[int, int, float, int]
_COLUMNS = ("step", "timestamp", "value", "is_nan")
_BATCH = 200  # rows a statement, within the 999 variables that every SQLite allows


def copy_points(
    database: Database, run_id: str, key: str, blocks: Iterable[bytes], limits: Counter[str]
) -> tuple[int, int]:
    """Returns how many points were added, and how many were there already."""
    added = read = 0
    latest: Point | None = None
    for block in blocks:
        if points := parse(block, limits):
            added += _insert(database, run_id, key, points)
            read += len(points)
            latest = max(max(points), latest or points[0])
            database.take_turns()
    if latest:
        where = {"key": key, "run_uuid": run_id}
        known = database.get("latest_metrics", where, _COLUMNS)
        if known is None or (known["step"], known["timestamp"] or 0, known["value"]) < latest[:3]:
            database.put("latest_metrics", where, dict(zip(_COLUMNS, latest, strict=True)), overwrite=True)
    return added, read - added


def parse(block: bytes, limits: Counter[str]) -> list[Point]:
    """Sound lines as rows. `limits` counts what MLflow's tables cannot hold."""
    fields, lines = block.split(), block.splitlines()
    if len(fields) == 3 * len(lines) and set(map(bytes.count, lines, repeat(b" "))) == {2}:
        steps, times = list(map(int, fields[2::3])), list(map(int, fields[0::3]))
        values = list(map(float, fields[1::3]))
        if math.isfinite(sum(values)) and max(max(times), max(steps), -min(steps)) < 2**63:
            return list(zip(steps, times, values, [0] * len(lines), strict=True))
    points = []
    for line in lines:
        first, second, *rest = line.split()
        time, value, step = int(first), float(second), int(rest[0]) if rest else 0
        if max(time, abs(step)) >= 2**63:
            limits["huge_number"] += 1
            continue
        if len(rest) > 1:
            limits["dataset_name"] += 1
        if math.isinf(value):
            limits["infinity"] += 1
            value = math.copysign(sys.float_info.max, value)
        points.append((step, time, 0.0, 1) if math.isnan(value) else (step, time, value, 0))
    return points


def _insert(database: Database, run_id: str, key: str, points: list[Point]) -> int:
    (last,) = database.execute("SELECT coalesce(max(rowid), 0) FROM metrics").fetchone()
    for batch in _batches(points):
        rows = ", ".join(["(?1, ?2, ?, ?, ?, ?)"] * len(batch))
        database.execute(
            f"INSERT OR IGNORE INTO metrics (run_uuid, key, {', '.join(_COLUMNS)}) VALUES {rows}",
            [run_id, key, *chain.from_iterable(batch)],
        )
    written = database.execute(
        f"SELECT {', '.join(_COLUMNS)} FROM metrics NOT INDEXED WHERE rowid > ? AND run_uuid = ? AND key = ?",
        (last, run_id, key),
    ).fetchall()
    if written != points:
        new = set(written)
        if not (new.issubset(points) and _all_held(database, run_id, key, [p for p in points if p not in new])):
            raise DDPExtError(f"The database did not return the points written for '{key}' of run {run_id}.")
    return len(written)


def _all_held(database: Database, run_id: str, key: str, points: list[Point]) -> bool:
    same = " AND ".join(f"{name} = column{number}" for number, name in enumerate(_COLUMNS, 1))
    for batch in _batches(points):
        rows = ", ".join(["(?, ?, ?, ?)"] * len(batch))
        missing = database.execute(
            f"SELECT 1 FROM (VALUES {rows}) "
            f"WHERE NOT EXISTS (SELECT 1 FROM metrics WHERE run_uuid = ? AND key = ? AND {same})",
            [*chain.from_iterable(batch), run_id, key],
        )
        if missing.fetchall():
            return False
    return True


def _batches(points: list[Point]) -> Iterator[list[Point]]:
    return (points[start : start + _BATCH] for start in range(0, len(points), _BATCH))
