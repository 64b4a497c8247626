"""What the Auto3DSeg tests share. Also a script, for the steps that need a process or a stack of their own."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "apps" / "auto3dseg"
TEMPLATES = EXAMPLE / "templates"
WATCHED = {"_target_": "tests.auto3dseg.faults.Watched", "lr": 0.01}
SPARE_HEAD = {"network#_target_": "tests.auto3dseg.faults.WithSpareHead"}


def write_cases(folder, **sizes):
    return runpy.run_path(str(EXAMPLE / "run.py"))["write_cases"](folder, **sizes)


def analysed(folder, **sizes):
    """BundleGen's arguments for cases in `folder`."""
    from monai.apps.auto3dseg import DataAnalyzer

    source = write_cases(folder / "cases", **sizes)
    (folder / "input.json").write_text(json.dumps(source))
    stats = str(folder / "datastats.yaml")
    DataAnalyzer(source["datalist"], source["dataroot"], stats, device="cpu", worker=0).get_all_case_stats()
    return {"data_stats_filename": stats, "data_src_cfg_name": str(folder / "input.json")}


def generate(work, entries, analysis):
    from monai.apps.auto3dseg import BundleGen

    generator = BundleGen(str(work), algos=entries, **analysis)
    generator.generate(str(work), num_fold=1, allow_skip=False)
    (only,) = saved_algos(work)
    return only["algo_instance"]


def saved_algos(work):
    from monai.apps.auto3dseg import import_bundle_algo_history

    return import_bundle_algo_history(str(work), only_trained=False)


def watch(folder, fault=""):
    """Have workers import this folder's faults, and write their checksums into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(WATCH=str(folder), FAULT=fault)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))


def checksums(folder, attempt=0, rank=0):
    return (folder / f"weights-{attempt}-{rank}").read_text().split()


def adam_steps(folder, attempt=0, rank=0):
    """For each step, the number that Adam's state gave it, and its learning rate."""
    lines = (folder / f"steps-{attempt}-{rank}").read_text().splitlines()
    return [(int(number), float(rate)) for number, rate in map(str.split, lines)]


def report_of(algo_folder, script="train"):
    return json.loads((Path(algo_folder) / "monai_ddp" / script / "report.json").read_text())


def runs_in(store):
    """The runs of a database or file store, oldest first, each with `steps`, the steps of each metric."""
    from mlflow import MlflowClient

    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    try:
        client = MlflowClient(f"sqlite:///{store}" if store.suffix == ".db" else store.as_uri())
        found = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
        for run in found:
            histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
            run.steps = {key: sorted(point.step for point in points) for key, points in histories.items()}
    finally:
        del os.environ["MLFLOW_ALLOW_FILE_STORE"]
    return sorted(found, key=lambda run: run.info.start_time)


def damaged_store(store):
    """One earlier run, and then what a kill leaves: its last point torn, and its experiment's record cut short."""
    from mlflow import MlflowClient

    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    client = MlflowClient(store.as_uri())
    experiment = client.create_experiment("Auto3DSeg")
    run = client.create_run(experiment, start_time=1, run_name="earlier").info.run_id
    client.log_metric(run, "val/acc", 0.5, step=0)
    client.set_terminated(run)
    del os.environ["MLFLOW_ALLOW_FILE_STORE"]
    with (store / experiment / run / "metrics" / "val" / "acc").open("a") as points:
        points.write("17000")
    record = store / experiment / "meta.yaml"
    record.write_text(record.read_text().rpartition("name:")[0])


def pipeline_in_new_process(work, params, env, fault=""):
    """AutoRunner, from `work/given.yaml`. Returns the class and score of the algo that it then finds saved."""
    os.environ.update(env)
    watch(work, fault)
    done = subprocess.run([sys.executable, __file__, work, json.dumps(params)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


def _pipeline(work, params):
    from monai.apps.auto3dseg import AutoRunner

    runner = AutoRunner(work, os.path.join(work, "given.yaml"))
    runner.set_analyze_params({"device": "cpu", "worker": 0})
    runner.set_num_fold(1)
    runner.set_training_params(json.loads(params))
    runner.run()
    for each in saved_algos(work):
        target = type(each["algo_instance"])
        print(json.dumps([f"{target.__module__}.{target.__name__}", each["best_metric"]]))


if __name__ == "__main__":
    _pipeline(*sys.argv[1:])
