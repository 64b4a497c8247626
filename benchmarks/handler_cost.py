"""What logging to SQLite costs the training thread, beside MONAI's handler, and what SIGKILL loses.

python benchmarks/handler_cost.py
"""

import multiprocessing
import os
import signal
import statistics
import tempfile
import time

import torch
from ignite.engine import Engine, Events
from mlflow import MlflowClient
from monai.handlers import MLFlowHandler as StockHandler

from monai_ddp_ext.handlers import MLFlowHandler

ROUNDS = 3
SECONDS = 1.5
KILLS = (2.6, 3.3, 3.9)


def engine_with(kind, uri, name):
    """Its steps run Python for 2 ms, so whatever a background thread takes of the interpreter is counted too."""

    def step(*_):
        started = time.thread_time()
        while time.thread_time() - started < 0.002:
            torch.ones(8).sum()
        return [torch.tensor(0.5)]

    engine = Engine(step)
    engine.optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    handler = kind and kind(uri, experiment_name=name, close_on_complete=True)
    if handler:
        handler.attach(engine)
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: handler.cur_run)
    return engine


def milliseconds_a_step(kind, uri):
    engine, times = engine_with(kind, uri, "cost"), []

    @engine.on(Events.ITERATION_COMPLETED)
    def _():
        times.append(time.perf_counter())
        if times[-1] - times[0] > SECONDS:
            engine.terminate()

    engine.run(range(10**9))
    return 1000 * (times[-1] - times[0]) / (len(times) - 1)


def seconds_lost(uri, after):
    running = multiprocessing.Event()

    def train():
        engine = engine_with(MLFlowHandler, uri, f"kill {after}")
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: running.set())
        engine.run(range(10**9))

    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    running.wait()
    time.sleep(after)
    killed = time.time()
    os.kill(child.pid, signal.SIGKILL)
    child.join()
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(f"kill {after}").experiment_id])
    return killed - max(point.timestamp for point in client.get_metric_history(run.info.run_id, "Loss")) / 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_STATE_HOME=folder, MLFLOW_DISABLE_TELEMETRY="true")
        os.chdir(folder)
        uri = f"sqlite:///{folder}/mlflow.db"
        kinds = (None, StockHandler, MLFlowHandler)
        rounds = [[milliseconds_a_step(kind, uri) for kind in kinds] for _ in range(ROUNDS)]
        bare, stock, ours = map(statistics.median, zip(*rounds, strict=True))
        lost = max(seconds_lost(uri, after) for after in KILLS)
    print(f"Load average {os.getloadavg()[0]:.1f}; a bare step takes {bare:.2f} ms.")
    print(f"Added to a step: MONAI {stock - bare:.2f} ms, ours {ours - bare:.3f} ms.")
    print(f"Ours / MONAI's: {(ours - bare) / (stock - bare):.4f} (goal: at most 0.05).")
    print(f"Missing from the store after SIGKILL: at most {lost:.2f} s of points (goal: at most 2).")


if __name__ == "__main__":
    main()
