"""Two nodes, as two agents on this machine."""

import re
from contextlib import ExitStack, contextmanager

import pytest

from tests.launch.commands import free_port, running
from tests.launch.conftest import write_script
from tests.waiting import wait_until

pytestmark = pytest.mark.end_to_end

WAIT = "time.sleep(1); open('started', 'w').close(); time.sleep(600)"  # By then the nodes know each other's workers.


def static(port, node):
    return ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]


def c10d(port, node, sizes="2"):
    settings = f"--rdzv-conf=is_host={node == 0},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=8"
    endpoint = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    return [f"--nnodes={sizes}", *endpoint, "--rdzv-id=job", settings]


@contextmanager
def two_nodes(folder, rendezvous, *arguments):
    port = free_port()
    with ExitStack() as stack:
        yield [stack.enter_context(running(folder / f"node_{n}", *rendezvous(port, n), *arguments)) for n in range(2)]


def wait_for_workers(nodes):
    wait_until(lambda: all((node.folder / "started").exists() for node in nodes))


@pytest.mark.parametrize("rendezvous", [static, pytest.param(c10d, marks=pytest.mark.extended)])
def test_both_nodes_restart_after_a_crash_and_finish(tmp_path, rendezvous):
    body = """
        dist.barrier()
        if (rank, attempt()) == (1, 0): os.kill(os.getpid(), signal.SIGKILL)
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        print("sum", total.item(), "local", os.environ["LOCAL_RANK"])
        dist.destroy_process_group()
    """
    with two_nodes(tmp_path, rendezvous, "--max-restarts=1", write_script(tmp_path, body, group=True)) as nodes:
        for code, report, output in [node.ended() for node in nodes]:
            assert code == 0, output
            assert [(each["cause"], each["rank"]) for each in report["attempts"]] == [("killed", 1), (None, None)]
            assert "sum 3 local 0" in output


def test_both_nodes_name_a_hang_and_then_an_error_on_one_of_them(tmp_path):
    body = """
        if rank == 3: os.kill(os.getpid(), signal.SIGSTOP) if attempt() == 0 else {}["label"]
        while rank != 0: time.sleep(0.1); heartbeat("train")
    """
    flags = ["--nproc-per-node=2", "--max-restarts=5", "--hang-timeout=1"]
    with two_nodes(tmp_path, c10d, *flags, write_script(tmp_path, body)) as nodes:
        for code, report, output in [node.ended() for node in nodes]:
            assert [(each["cause"], each["rank"]) for each in report["attempts"]] == [("hang", 3), ("exception", 3)]
            assert [worker["node"] for worker in report["attempts"][0]["workers"]] == [0, 0, 1, 1]
            assert code == 1
            assert "KeyError: 'label'" in output


@pytest.mark.parametrize(("rendezvous", "lost"), [(static, 0), pytest.param(c10d, 1, marks=pytest.mark.extended)])
@pytest.mark.slow
def test_a_lost_node_is_named_and_not_waited_for(tmp_path, rendezvous, lost):
    with two_nodes(tmp_path, rendezvous, "--max-restarts=2", write_script(tmp_path, WAIT)) as nodes:
        wait_for_workers(nodes)
        nodes[lost].kill()
        code, report, output = nodes[1 - lost].ended()
    assert (code, report["cause"], len(report["attempts"])) == (1, "interconnect", 1)
    assert "was lost" in output


@pytest.mark.extended
@pytest.mark.parametrize("lost", [0, 1])
def test_a_node_that_falls_silent_is_named(tmp_path, lost):
    with two_nodes(tmp_path, static, "--max-restarts=2", write_script(tmp_path, WAIT)) as nodes:
        wait_for_workers(nodes)
        frozen = nodes[lost].children(recursive=True)
        for process in frozen:
            process.suspend()
        try:
            _, report, _ = nodes[1 - lost].ended()
        finally:
            for process in frozen:
                process.resume()
    assert (report["summary"], report["rank"]) == ("a node was lost", lost)


@pytest.mark.extended
def test_a_stopped_node_ends_the_other(tmp_path):
    with two_nodes(tmp_path, static, "--max-restarts=2", write_script(tmp_path, WAIT)) as nodes:
        wait_for_workers(nodes)
        nodes[0].terminate()
        stopped, other = (node.ended()[1] for node in nodes)
    assert (stopped["status"], other["status"], len(other["attempts"])) == ("stopped", "failed", 1)
    assert "was stopped by SIGTERM" in other["evidence"]


@pytest.mark.extended
def test_a_job_with_a_range_of_sizes_grows_and_shrinks(tmp_path):
    body = """
        size = torch.ones(1)
        dist.all_reduce(size)
        open(f"size_{size.item():.0f}", "w").close()
        time.sleep(600 * (attempt() < 2))
        dist.destroy_process_group()
    """
    port, arguments = free_port(), ["--max-restarts=1", write_script(tmp_path, body, group=True)]
    with running(tmp_path / "first", *c10d(port, 0, "1:2"), *arguments) as first:
        wait_until((first.folder / "size_1").exists)
        with running(tmp_path / "second", *c10d(port, 1, "1:2"), *arguments):
            wait_until((first.folder / "size_2").exists)
        code, report, _ = first.ended()
    assert code == 0
    assert [(each["status"], len(each["workers"])) for each in report["attempts"]] == [
        ("regrouped", 1),
        ("failed", 2),
        ("finished", 1),
    ]


SAVING = """
    from monai_ddp_ext import Resumable
    network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    training = Resumable("run", network=network, optimizer=optimizer)
    for epoch in training.epochs(1):
        for step in training.batches(torch.utils.data.DataLoader(range(4))):
            print("step", int(step))
            if step == 1 and not os.path.exists("started"):
                open("started", "w").close()
                time.sleep(2)  # A step that outlasts the time which workers get after a failure.
                open("mid_step", "w").close()
                time.sleep(4)
            network(torch.ones(1)).sum().backward()
            optimizer.step()
    dist.destroy_process_group()
"""


@pytest.mark.extended
@pytest.mark.parametrize(("rendezvous", "first", "later"), [(static, 1, None), (c10d, 0, None), (static, 0, 1)])
def test_every_nodes_workers_save_when_one_node_is_stopped(tmp_path, rendezvous, first, later):
    arguments = ["--max-restarts=2", write_script(tmp_path, SAVING, group=True)]
    with two_nodes(tmp_path, rendezvous, *arguments) as nodes:
        wait_for_workers(nodes)
        nodes[first].terminate()
        if later:
            wait_until((nodes[later].folder / "mid_step").exists)
            nodes[later].terminate()
        for code, report, output in [node.ended() for node in nodes]:
            assert (code, [each["status"] for each in report["attempts"]]) == (1, ["stopped"]), output
            assert "SIGTERM" in report["evidence"] and "step 2" in report["evidence"], output
            assert "Traceback" not in output
    with two_nodes(tmp_path, rendezvous, *arguments) as nodes:
        for code, _, output in [node.ended() for node in nodes]:
            assert (code, re.findall(r"^step (\d)", output, re.MULTILINE)) == (0, ["2", "3"]), output
