"""A monitor in the background hides no deadlock, and a helper that the main thread waits for may take its time."""

import sqlite3
from contextlib import closing

import pytest

extended = pytest.mark.extended

MONITORS = """
import queue, subprocess, threading, psutil
def sample():
    psutil.virtual_memory()
    with open(f"monitor_{rank}.log", "a") as file: print("alive", file=file)
def every_moment(step, pause=time.sleep):
    while True: step(); pause(0.2)
def in_thread(*arguments, daemon=True):
    threading.Thread(target=every_moment, args=arguments, daemon=daemon).start()
def with_timers():
    sample()
    threading.Timer(0.2, with_timers).start()
def start_monitors():
    points = queue.Queue()
    in_thread(sample)
    in_thread(lambda: print("alive", file=sys.stderr), threading.Event().wait, daemon=False)
    in_thread(lambda: points.put(subprocess.run(["cat", "/proc/loadavg"], capture_output=True)))
    in_thread(lambda: (points.get(), sample()), int)
    with_timers()
    subprocess.Popen(["sh", "-c", "while :; do echo alive >> monitor.log; sleep 0.2; done"])
threading.Timer(40, os._exit, [1]).start()  # Fails the test, should the hang go unnoticed.
"""
LOADER = """
import torch
class Stuck:
    def __len__(self): return 1
    def __getitem__(self, index): threading.Event().wait()
"""
DEADLOCKS = {
    "lock": "lock = threading.Lock(); lock.acquire(); lock.acquire()",
    "event": "threading.Event().wait()",
    "queue": "queue.Queue().get()",
    "sleep": "time.sleep(600)",
    "loop": "while True: time.sleep(0.1)",
    "join": "stuck = threading.Thread(target=threading.Event().wait); stuck.start(); stuck.join()",
    "loader": "list(torch.utils.data.DataLoader(Stuck(), num_workers=1))",
}


@extended
def test_monitors_hide_no_deadlock_on_one_rank_while_the_other_waits(attempts):
    body = f"{MONITORS}start_monitors()\ndist.barrier()\nif rank: threading.Event().wait()\ndist.barrier()"
    verdict = attempts(body, group=True, hang_timeout=2)
    assert (verdict.cause, verdict.rank) == ("hang", 1) and "threading.Event().wait()" in verdict.evidence


@pytest.mark.parametrize(
    "kind", [kind if kind == "event" else pytest.param(kind, marks=extended) for kind in DEADLOCKS]
)
def test_monitors_hide_no_deadlock_of_any_kind(attempts, kind):
    body = f"{MONITORS}{LOADER * (kind == 'loader')}start_monitors()\n{DEADLOCKS[kind]}"
    verdict = attempts(body, workers=1, hang_timeout=2)
    assert verdict.cause == "hang" and DEADLOCKS[kind][:30] in verdict.evidence


@extended
def test_our_own_system_metrics_hide_no_deadlock(attempts):
    verdict = attempts(
        """
        import threading
        from ignite.engine import Engine
        from monai_ddp_ext.handlers import MLFlowHandler
        def step(engine, batch):
            while handler.cur_run is None: time.sleep(0.1)
            threading.Timer(60, os._exit, [1]).start()
            threading.Event().wait()
        trainer = Engine(step)
        handler = MLFlowHandler("sqlite:///system.db", log_system_metrics=True, system_metrics_sampling_interval=0.5)
        handler.attach(trainer)
        trainer.run([0])
        """,
        workers=1,
        hang_timeout=5,
    )
    assert verdict.cause == "hang" and "threading.Event().wait()" in verdict.evidence
    with closing(sqlite3.connect(attempts.job.state_dir / "system.db")) as store:
        assert (
            store.execute("select count(distinct timestamp) from metrics where key like 'system/%'").fetchone()[0] > 3
        )


# Each helper looks just like a monitor: it writes a byte and sleeps. Only the main thread's wait tells them apart.
HELPERS = """
import asyncio, concurrent.futures, multiprocessing, queue, subprocess, threading
SHELL = "for n in 1 2 3 4 5 6 7 8 9 10; do echo x >> slow_disk; sleep 0.2; done"
def slowly(result=0):
    for _ in range(10):
        with open("slow_disk", "a") as file: file.write("x")
        time.sleep(0.2)
    return result
def start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
def joined():
    start(lambda: start(slowly).join()).join()
def event():
    done = threading.Event()
    start(lambda: (slowly(), done.set()))
    done.wait()
class Prefetcher:
    def __init__(self): self.batches = queue.Queue()
    def fill(self): self.batches.put(slowly())
def queued():
    prefetcher = Prefetcher()
    start(prefetcher.fill)
    prefetcher.batches.get()
LOCK = threading.Lock()
def locked():
    LOCK.acquire()
    start(lambda: (slowly(), LOCK.release()))
    LOCK.acquire()
def polled():
    thread = start(slowly)
    while thread.is_alive(): time.sleep(0.1)
def thread_pool():
    with concurrent.futures.ThreadPoolExecutor(2) as pool: pool.submit(slowly).result()
def event_loop():
    asyncio.run(asyncio.to_thread(slowly))
def process_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool: pool.apply(slowly)
def program():
    os.system(SHELL)
def program_of_a_thread():
    start(lambda: subprocess.run(SHELL, shell=True, timeout=60)).join()
def polled_program():
    process = subprocess.Popen(SHELL, shell=True)
    while process.poll() is None: time.sleep(0.1)
def short_programs():
    for _ in range(5): os.system("echo x >> slow_disk"); time.sleep(0.4)
def at_exit():
    threading.Thread(target=slowly).start()
def busy_without_a_link():
    def compute(release, end):
        while time.monotonic() < end: pass
        release()
    lock = threading.Lock()
    lock.acquire()
    start(compute, lock.release, time.monotonic() + 2)
    lock.acquire()
"""
MONAI = """
from monai.data import CacheDataset, DataLoader, Dataset, SmartCacheDataset, ThreadDataLoader
def cache():
    CacheDataset([0], slowly, num_workers=2, progress=False)
def smart_cache():
    dataset = SmartCacheDataset([0, 1], slowly, cache_num=1, replace_rate=1, progress=False)
    dataset.start(), dataset.update_cache(), dataset.shutdown()
def loader():
    list(DataLoader(Dataset([0], slowly), num_workers=1))
def thread_loader():
    list(ThreadDataLoader(Dataset([0], slowly)))
def thread_loader_with_workers():
    list(ThreadDataLoader(Dataset([0], slowly), num_workers=1))
"""


@pytest.mark.parametrize(
    "helpers",
    [
        "queued, polled, process_pool, busy_without_a_link",
        pytest.param("joined, event, locked, thread_pool, event_loop, at_exit", marks=extended),
        pytest.param("program, program_of_a_thread, polled_program, short_programs", marks=extended),
        pytest.param("cache, smart_cache, loader, thread_loader, thread_loader_with_workers", marks=extended),
    ],
)
def test_a_helper_that_the_main_thread_waits_for_is_no_hang(attempts, helpers):
    steps = f"for helper in [{helpers}]:\n    heartbeat(helper.__name__)\n    helper()\n"
    verdict = attempts(HELPERS + MONAI * ("cache" in helpers) + steps, workers=1, hang_timeout=1)
    assert verdict is None, (attempts.outcome.records[0].phase, verdict.evidence)
