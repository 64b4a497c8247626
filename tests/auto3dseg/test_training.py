"""The example template on real workers: what stock Auto3DSeg dies of, and ours finishing."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import nibabel
import pytest
import torch
import yaml
from monai.apps.auto3dseg import AutoRunner, export_bundle_algo_history

from monai_ddp_ext.auto3dseg import algos
from monai_ddp_ext.compat.installed import version
from monai_ddp_ext.compat.mlflow import refuses_file_stores
from monai_ddp_ext.errors import TrainingFailed, UsageError
from tests.auto3dseg.helping import (
    SPARE_HEAD,
    TEMPLATES,
    WATCHED,
    adam_steps,
    checksums,
    damaged_store,
    generate,
    pipeline_in_new_process,
    report_of,
    runs_in,
    saved_algos,
    watch,
)

# Four training cases: two steps an epoch on two workers, four on one.
SHORT = {"num_epochs": 3, "optimizer": WATCHED}


def source_of(analysis):
    return {**json.loads(Path(analysis["data_src_cfg_name"]).read_text()), "num_fold": 1}


@pytest.fixture
def stock(analysis, tmp_path, monkeypatch):
    """The template's own class, with file stores allowed, so that each test meets only its own fault."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.syspath_prepend(TEMPLATES)
    entry = {"_target_": "tissue.scripts.algo.TissueAlgo", "template_path": str(TEMPLATES)}
    return generate(tmp_path, {"tissue": entry}, analysis)


@pytest.mark.extended
def test_stock_dies_of_a_damaged_store(stock, tmp_path):
    damaged_store(tmp_path / "tissue_0" / "model" / "mlruns")
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    with pytest.raises(RuntimeError, match="in set_experiment"):
        stock.train({"num_epochs": 1})


@pytest.mark.extended
def test_stock_dies_of_unused_parameters(stock, tmp_path):
    watch(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(PET_MASTER_ADDR="127.0.0.1", PET_MASTER_PORT=str(free.getsockname()[1]))
    stock.device_setting["n_devices"] = 2
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        stock.train({"backend": "gloo", **SPARE_HEAD})


@pytest.mark.extended
def test_stock_dies_of_a_killed_worker_and_counts_as_trained(stock, tmp_path):
    watch(tmp_path, fault="kill:0:5")
    with pytest.raises(RuntimeError, match="subprocess call error -9"):
        stock.train({"optimizer#_target_": WATCHED["_target_"]})
    assert saved_algos(tmp_path)[0]["is_trained"]
    assert [run.info.status for run in runs_in(tmp_path / "tissue_0" / "model" / "mlruns")] == ["RUNNING"]


@pytest.mark.end_to_end
@pytest.mark.image_only
def test_ours_finishes_with_all_three_and_ensembles(analysis, tmp_path):
    work = tmp_path / "my work, 1"
    damaged_store(tmp_path / "mlruns")
    watch(tmp_path, fault="kill:1:4")
    store, takes_store = {"mlflow_tracking_uri": str(tmp_path / "mlruns")}, version("monai") >= (1, 3, 1)
    runner = AutoRunner(str(work), source_of(analysis), algos(TEMPLATES), **(store if takes_store else {}))
    runner.set_analyze_params({"device": "cpu", "worker": 0})
    runner.set_device_info([0, 1])
    runner.set_num_fold(1)  # MONAI 1.3.0 does not read it from the input.
    runner.set_training_params(SHORT | SPARE_HEAD | ({} if takes_store else store))
    runner.run()

    assert [attempt["cause"] for attempt in report_of(work / "tissue_0")["attempts"]] == ["killed", None]
    before, after = checksums(tmp_path, attempt=0), checksums(tmp_path, attempt=1)
    assert before[:5] == checksums(tmp_path, attempt=0, rank=1) and len(set(before[:5])) == 5
    assert after == checksums(tmp_path, attempt=1, rank=1)
    assert (after[0], len(after)) == (before[4], 1 + 2), "only the last epoch is trained again, from its own start"
    assert adam_steps(tmp_path, attempt=1) == [(5, 0.01 * 0.98**2), (6, 0.01 * 0.98**2)]
    assert not (work / "tissue_0" / "monai_ddp" / "train" / "snapshot").exists()

    earlier, ours = runs_in(tmp_path / ("mlflow.db" if refuses_file_stores() else "mlruns"))
    assert earlier.steps == {"val/acc": [0]}
    assert (ours.info.status, ours.steps) == ("FINISHED", {"train/loss": [0, 1, 2], "val/acc": [0, 1, 2]})
    assert ours.data.tags["ddp.unused"] == "spare.weight, spare.bias"
    assert not list(tmp_path.glob("mlartifacts")) and f"{tmp_path}/mlruns/" in ours.info.artifact_uri

    config = yaml.safe_load((work / "tissue_0" / "configs" / "hyper_parameters.yaml").read_text())
    assert config["pretrained_ckpt_name"] is None, "inference must load the best model, not the restart's"
    progress = yaml.safe_load((work / "tissue_0" / "model" / "progress.yaml").read_text())
    scores = [row["best_avg_dice_score"] for row in progress]
    assert scores == sorted(scores) and saved_algos(work)[0]["best_metric"] == scores[-1]
    (prediction,) = work.glob("ensemble_output/*.nii.gz")
    assert nibabel.load(prediction).shape == (16, 16, 16)

    shutil.rmtree(work / "ensemble_output")
    shutil.copy(work / "input.yaml", work / "given.yaml")
    assert pipeline_in_new_process(work, {}, {}) == ["monai_ddp_ext.auto3dseg.TissueAlgo", scores[-1]]
    assert prediction.exists()


@pytest.mark.extended
def test_a_target_in_yaml_on_the_older_stack(analysis, tmp_path, older_env):
    templates = shutil.copytree(TEMPLATES, tmp_path / "templates")
    work, store = tmp_path / "my work", tmp_path / "mlruns"
    damaged_store(store)
    work.mkdir()
    entry = f"{{_target_: monai_ddp_ext.auto3dseg.TissueAlgo, template_path: {templates}, Max-Restarts: 0}}"
    source = yaml.safe_dump({**source_of(analysis), "mlflow_tracking_uri": str(store)})
    (work / "given.yaml").write_text(f"{source}algos:\n  tissue: {entry}\n")

    target, score = pipeline_in_new_process(work, SHORT, older_env)
    assert target == "monai_ddp_ext.auto3dseg.TissueAlgo" and 0 < score < 1
    assert [(run.info.status, run.steps["val/acc"]) for run in runs_in(store)] == [
        ("FINISHED", [0]),
        ("FINISHED", [0, 1, 2]),
    ]
    shutil.rmtree(templates)
    shutil.rmtree(work / "ensemble_output")
    assert pipeline_in_new_process(work, {}, older_env) == [target, score]
    assert list(work.glob("ensemble_output/*.nii.gz"))


@pytest.mark.extended
def test_a_full_gpu_is_named_and_the_algo_is_untrained_until_it_is_continued(analysis, tmp_path):
    algo = generate(tmp_path, algos(TEMPLATES, workers=2), analysis)
    saved = tmp_path / "tissue_0" / "algo_object.json"
    saved.write_text(json.dumps({**json.loads(saved.read_text()), "best_metric": 0.9}))  # of an earlier training
    watch(tmp_path / "first", fault="oom:1:2")
    with pytest.raises(TrainingFailed, match=r"(?s)worker 1 .*out of GPU memory.*Tried to allocate 2.00 GiB") as raised:
        algo.train(SHORT)
    assert (raised.value.report["cause"], raised.value.report["rank"]) == ("gpu_out_of_memory", 1)
    assert len(raised.value.report["attempts"]) == 1
    store = tmp_path / "tissue_0" / "model" / "mlflow.db"
    assert [run.info.status for run in runs_in(store)] == ["FAILED"]
    assert (store.parent / "progress.yaml").exists()
    (found,) = saved_algos(tmp_path)
    assert not found["is_trained"]

    (store.parent / "progress.yaml").unlink()  # as if the kill had come right after the best model was saved
    watch(tmp_path / "second")
    found["algo_instance"].train(SHORT | {"ddp_ext.workers": 1})
    assert checksums(tmp_path / "second")[0] == checksums(tmp_path / "first")[2]
    assert adam_steps(tmp_path / "second")[0] == (3, 0.01 * 0.98)
    progress = yaml.safe_load((store.parent / "progress.yaml").read_text())
    assert progress[0]["best_avg_dice_score_epoch"] == 0
    assert progress[-1]["best_avg_dice_score"] == torch.load(store.parent / "model.pt")["best_metric"]
    assert [(run.info.status, run.steps["val/acc"]) for run in runs_in(store)] == [("FINISHED", [0, 1, 2])]
    assert saved_algos(tmp_path)[0]["is_trained"]


@pytest.mark.extended
def test_a_template_with_other_habits_is_tracked_but_not_trained_twice_over(analysis, tmp_path):
    algo = generate(tmp_path, algos(TEMPLATES, workers=2), analysis)
    scripts = tmp_path / "tissue_0" / "scripts"
    shutil.copy(Path(__file__).with_name("other_habits.py"), scripts / "train.py")
    with pytest.raises(TrainingFailed, match="would be 2 separate trainings"):
        algo.train({"mlflow_tracking_uri": scripts / "mlruns"})
    outer, inner = runs_in(scripts / "mlflow.db")
    assert (outer.info.status, outer.steps) == ("FAILED", {"Dice _liver_": [0, 1, 2]})
    assert outer.data.params == {"run": outer.info.run_id}
    assert (inner.info.status, inner.steps) == ("FINISHED", {"inner": [0]})
    assert [path.parts[-3] for path in scripts.glob("mlruns/**/note.txt")] == [outer.info.run_id]


@pytest.mark.end_to_end
def test_a_refused_training_leaves_a_trained_algo_trained(analysis, tmp_path):
    algo = generate(tmp_path, algos(TEMPLATES, store="check"), analysis)
    damaged_store(tmp_path / "tissue_0" / "model" / "mlruns")
    (tmp_path / "tissue_0" / "model" / "progress.yaml").write_text("- best_avg_dice_score: 0.9\n")
    with pytest.raises(UsageError, match="is damaged"):
        algo.train()
    with pytest.raises(UsageError, match="NUM_NODES is 2"):
        algo.train({"ddp_ext.store": "off"}, {"NUM_NODES": 2})
    export_bundle_algo_history([{"algo_instance": algo}])
    assert saved_algos(tmp_path)[0]["best_metric"] == 0.9


@pytest.mark.extended
def test_the_example_runs(tmp_path):
    script = TEMPLATES.parent / "run.py"
    subprocess.run(["python", script, tmp_path, "--workers", "2"], check=True)
    assert [each["best_metric"] > 0.6 for each in saved_algos(tmp_path)] == [True, True]
    assert list(tmp_path.glob("ensemble_output/*.nii.gz"))
