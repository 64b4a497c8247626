"""Every private name of a library that the package uses is checked before a training, and has a test in this folder."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine, Events

import monai_ddp_ext
from monai_ddp_ext import AutoDDP
from monai_ddp_ext.compat import ignite, mlflow, monai, monailabel
from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.compat.private import PrivateNames
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label.publishing import take_over_publishing
from tests.ddp.running import ranks
from tests.ddp.test_overlap import traffic
from tests.handlers.test_resilience import build
from tests.launch.commands import running
from tests.launch.conftest import write_script

TABLES = [
    table
    for module in (torch_compat, ignite, monai, mlflow, monailabel)
    for table in vars(module).values()
    if isinstance(table, PrivateNames)
]
CHECKED = {part for table in TABLES for name in table.names for part in re.split(r"[.:]", name) if part[0] == "_"}
# Read with a default or only reached through the user's own call, so that their absence changes nothing.
HARMLESS = {"_ddp_params_and_buffers_to_ignore", "_in_backward_optimizers", "_use_python_reducer", "_timeout"}
HARMLESS |= {"_register_builtin_comm_hook", "_register_buffer_comm_hook", "_set_static_graph", "_get_ddp_logging_data"}
HARMLESS |= {"_state_dict_all_req_keys", "_dataset", "_distributed_c10d", "_dump_nccl_trace_json"}
PYTHONS = {
    "_args",
    "_target",
    "_current_frames",
    "_current_exceptions",
    "_run_module_as_main",
    "_on_queue_feeder_error",
}
NOT_FOREIGN = {"_exit", "_fields", "_make", "_ddp_ext_protected"}  # public in Python despite their names, or ours


def foreign_names():
    """Private names that the source reads from another object or imports, and that none of our classes defines."""
    used, ours, inherited = set(), set(), set()
    for file in Path(monai_ddp_ext.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Attribute(ast.Call(ast.Name("super")), name):
                    inherited.add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.FunctionDef(name):
                    ours.add(name)
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    ours.add(name)
                case ast.Attribute(_, name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                    used.add(name)
                case ast.ImportFrom(module, names):
                    used.update(module.split("."), (each.name for each in names))
    return {name for name in (used - ours) | inherited if re.match("_[a-zA-Z]", name)} - NOT_FOREIGN


def test_each_private_name_is_checked_before_training():
    assert len(foreign_names()) > 40
    assert foreign_names() - CHECKED - HARMLESS - PYTHONS == set()


def test_each_private_name_has_a_test():
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py") if str(file) != __file__)
    assert (CHECKED | HARMLESS | PYTHONS) - set(re.findall(r"\w+", tests)) == set()


def test_the_installed_libraries_have_them_all():
    assert [name for table in TABLES for name in table.missing() if ":" in name] == []


def test_a_torch_without_a_method_that_auto_ddp_overrides_is_refused():
    code = (
        "import torch; del torch.nn.parallel.DistributedDataParallel._post_forward; from monai_ddp_ext import AutoDDP"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert re.search(r"AutoDDP cannot work: torch \S+ has no \S+_post_forward.*pip install 'torch==", done.stderr)


@ranks(2)
def test_a_missing_timeout_costs_a_warning_and_no_gradient(rank, caplog):
    torch_compat.GROUP_TIMEOUT.names += ("torch.distributed:_renamed",)  # torch itself needs the real ones.
    for _ in range(2):
        model = AutoDDP(torch.nn.Linear(1, 1))
        model(torch.tensor([rank + 1.0])).backward()
        assert model.module.weight.grad.item() == 1.5
    assert caplog.text.count("process group is switched off") == 1


@ranks(2)
def test_without_the_hook_on_collectives_gradients_are_sent_as_backward_ends(rank, caplog):
    torch_compat.COLLECTIVE_HOOK.names += ("torch._C:_renamed",)
    assert traffic([[0, 1]] * 3) == [(0, 2)] * 3
    assert caplog.text.count("while backward runs is switched off") == 1


def test_a_saver_that_has_changed_stops_the_training_before_its_first_step(tmp_path):
    from monai.handlers import CheckpointSaver

    from monai_ddp_ext.events import attached

    trainer = build(tmp_path)
    for saver in attached([trainer, trainer.evaluator], CheckpointSaver):
        del saver._final_checkpoint
    with pytest.raises(UsageError, match="has no _final_checkpoint"):
        trainer.run()
    assert trainer.state.iteration == 0


def test_a_publisher_that_has_changed_publishes_by_itself(caplog):
    from monailabel.tasks.train.handler import PublishStatsAndModel

    engine, publisher = (
        Engine(lambda *_: None),
        PublishStatsAndModel("stats", "served", "best", 0, "id", "folder", None, None),
    )
    publisher.attach(engine)
    del publisher._stats_path
    ours = SimpleNamespace(round=SimpleNamespace(served=Path("served")))
    take_over_publishing(engine, None, ours)
    engine.fire_event(Events.STARTED)
    assert (publisher._publish_path, ours.is_guarded) == ("served", False)
    assert "Safe publishing is switched off" in caplog.text


def test_a_torch_whose_launcher_has_changed_is_refused_before_any_worker_starts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch.distributed.run'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with running(tmp_path, write_script(tmp_path, "print('hello')")) as run:
        assert run.wait(120) == 2
    (line,) = (tmp_path / "output").read_text().splitlines()
    assert line.startswith("The workers cannot be started") and "pip install 'torch==" in line


def test_trouble_in_torch_after_the_workers_have_finished_leaves_them_finished(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'launch.agent' in str(sys.orig_argv):\n"
        "    from torch.distributed.elastic.multiprocessing.tail_log import TailLog\n"
        "    TailLog.stop = lambda self: self.gone_in_this_release\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with running(tmp_path, write_script(tmp_path, "print('hello')")) as run:
        code, report, output = run.ended()
    assert (code, report["status"]) == (0, "finished")
    assert "Could not close the workers' log files: AttributeError" in output
