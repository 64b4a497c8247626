"""Sample the machine with MLflow's own monitors. Its own sampler needs the store up, and sets the global URI."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

logger = logging.getLogger(__name__)


class SystemSampler:
    """Calls `log` with the `system/` metrics after every `samples` samples, taken `interval` seconds apart."""

    def __init__(self, log: Callable[[dict[str, float]], None], interval: float, samples: int) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._sample, args=(_monitors(), log, interval, samples), name="mlflow-system", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(5)

    def _sample(
        self, monitors: list[Any], log: Callable[[dict[str, float]], None], interval: float, samples: int
    ) -> None:
        try:
            while True:
                for _ in range(samples):
                    for monitor in monitors:
                        monitor.collect_metrics()
                    if self._stopped.wait(interval):
                        return
                for monitor in monitors:
                    log({f"system/{key}": value for key, value in monitor.aggregate_metrics().items()})
                    monitor.clear_metrics()
        except Exception as error:
            logger.warning("System metrics are no longer recorded: %s", error)


def _monitors() -> list[Any]:
    from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
    from mlflow.system_metrics.metrics.disk_monitor import DiskMonitor
    from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor
    from mlflow.system_metrics.metrics.network_monitor import NetworkMonitor

    monitors = []
    for kind in (CPUMonitor, DiskMonitor, NetworkMonitor, GPUMonitor):
        with suppress(Exception):  # this machine lacks the hardware
            monitors.append(kind())
    return monitors
