"""One driver for each integration. Each starts the toy training as a user would, and knows where its files are."""

import json
import logging
import multiprocessing
import os
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from monai_ddp_ext.errors import TrainingFailed, UsageError
from monai_ddp_ext.status.files import read_status
from tests.matrix import toy

ROOT = Path(__file__).parents[2]
# The commands exit with 1 and 2 where Python raises these.
EXIT_CODES = {0: None, 1: TrainingFailed, 2: UsageError}


@dataclass
class Job:
    """A process that supervises one training."""

    folder: Path
    process: multiprocessing.Process = None
    report: dict | None = None  # report.json, as it was when the job ended
    status: dict | None = None  # likewise

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def error(self):
        assert self.process.exitcode in EXIT_CODES, self.output
        return EXIT_CODES[self.process.exitcode]

    @property
    def epochs(self):
        """Those that it began, counted from 1."""
        return self._column(0)

    @property
    def weights(self):
        """A checksum of the network at the beginning of each."""
        return self._column(1)

    def _column(self, number):
        return [int(line.split()[number]) for line in (self.folder / "epochs").read_text().splitlines()]


class Driver:
    """A subclass has `train(store)`, and the paths `state_dir` and `mlruns`. All its files are under `work`."""

    workers = 1
    cases = checkpoint_every = memory = None  # these settings, if not the default
    score = "val_mean_dice"  # in MLflow

    def __init__(self, folder):
        self.folder, self.work, self.studies = folder, folder / "work", folder / "studies"
        self.work.mkdir(parents=True)
        toy.write_cases(self.studies)
        self._jobs = 0

    def run(self, fault="", store="repair"):
        with self.running(fault, store) as job:
            return job

    @contextmanager
    def running(self, fault="", store="repair"):
        """Waits for the job's end on leaving."""
        self._jobs += 1
        job = Job(self.folder / f"job_{self._jobs}")
        job.folder.mkdir()
        for name in ("output", "epochs"):
            (job.folder / name).touch()
        # Forked, or each job in Python would spend longer on its imports than on its training.
        job.process = multiprocessing.get_context("fork").Process(target=self._main, args=(job, fault, store))
        job.process.start()
        try:
            yield job
            job.process.join(400)
        finally:
            job.process.kill()
            job.process.join()
        if (report := self.state_dir / "report.json").exists():
            job.report = json.loads(report.read_text())
        job.status = read_status(self.state_dir)

    def move_cases(self):
        """To new paths, with new modification times."""
        old = self.studies
        self.studies = shutil.copytree(old, self.folder / "other disk" / "cases", copy_function=shutil.copyfile)
        shutil.rmtree(old)

    def _settings(self):
        return {name: str(value) for name in ("cases", "checkpoint_every", "memory") if (value := getattr(self, name))}

    def _flags(self):
        return [word for name, value in self._settings().items() for word in (f"--{name}", value)]

    def _main(self, job, fault, store):
        with (job.folder / "output").open("a") as output:
            for descriptor in {1, 2, sys.stdout.fileno(), sys.stderr.fileno()}:  # pytest has streams of its own
                os.dup2(output.fileno(), descriptor)
        logging.root.handlers.clear()
        os.chdir(self.work)
        (job.folder / "pid").write_text(str(os.getpid()))
        os.environ.update({toy.FAULT: fault, toy.JOB: str(job.folder)})
        os.environ.update(CUDA_VISIBLE_DEVICES="", XDG_STATE_HOME=str(self.folder / "state"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        if store == "off":  # Or a new MLflow would refuse the file store, which is the user's to allow.
            os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        try:
            self.train(store)
        except Exception as error:
            logging.exception("The job raised")
            codes = [code for code, kind in EXIT_CODES.items() if kind and isinstance(error, kind)]
            sys.exit(codes[0] if codes else 70)


def _become_command(*words):
    os.execv(sys.executable, [sys.executable, "-m", "monai_ddp_ext", *map(str, words)])


class Script(Driver):
    def __init__(self, folder):
        super().__init__(folder)
        self.state_dir, self.mlruns = self.work / "state", self.work / "mlruns"

    def train(self, store):
        flags = ["--nproc-per-node", self.workers, "--max-restarts", 1, "--store", store, "--state-dir", self.state_dir]
        _become_command("run", *flags, *self._flags(), *self.script())

    def script(self):
        return Path(__file__).with_name("script.py"), self.studies, self.state_dir, self.mlruns.as_uri()


class UneditedScript(Script):
    def script(self):
        return "--mode", "auto", "--resume", "auto", Path(__file__).with_name("unedited.py"), self.studies

    def __init__(self, folder):
        super().__init__(folder)
        self.mlruns = None


class Loop(UneditedScript):
    def script(self):
        return Path(__file__).with_name("loop.py"), self.studies, self.state_dir


class Bundle(Driver):
    """The example bundle, with the toy network."""

    def __init__(self, folder):
        super().__init__(folder)
        self.state_dir, self.mlruns = self.work / "eval" / "ddp_ext", self.work / "eval" / "mlruns"
        path = shutil.copytree(ROOT / "apps" / "tissue_bundle" / "configs", self.work / "configs") / "train.json"
        config = json.loads(path.read_text())
        config.update(epochs=toy.EPOCHS, val_cases=toy.VALIDATED, patch=toy.EDGE)
        config["network_def"] = {"_target_": "tests.matrix.toy.Net"}
        config["train"]["dataloader"]["batch_size"] = 1
        config["train"]["handlers"].append({"_target_": "tests.matrix.toy.Watcher"})
        path.write_text(json.dumps(config))

    def train(self, store):
        ours = ["--workers", self.workers, "--store", store, *self._flags()]
        paths = ["--config_file", "configs/train.json", "--bundle_root", self.work, "--dataset_dir", self.studies]
        _become_command("bundle", "run", *ours, *paths, "--tracking", "mlflow", "--tracking_uri", self.mlruns.as_uri())


class Label(Driver):
    def __init__(self, folder):
        from monailabel.datastore.local import LocalDatastore

        from monai_ddp_ext.label import harden
        from tests.matrix.label_task import Task

        super().__init__(folder)
        self.state_dir = self.work / "toy" / "train_01"
        self.mlruns = self.state_dir / "mlruns"

        def train(store):
            logging.basicConfig(level=logging.INFO, format="%(message)s")  # The server sets up logging.
            task = Task(str(self.work / "toy"), amp=False, publish_path=str(self.work / "toy.pt"))
            settings = {"workers": str(self.workers), "store": store, **self._settings()}
            trainers = harden({"toy": task}, {f"ddp_ext.{name}": value for name, value in settings.items()})
            request = {"model": "toy", "max_epochs": toy.EPOCHS, "val_split": toy.VALIDATED / len(toy.CASES)}
            request |= {"dataset": "CacheDataset", "dataloader": "DataLoader", "tracking": "mlflow", "device": "cpu"}
            trainers["toy"](request, LocalDatastore(str(self.studies), extensions=["*.nii.gz"]))

        self.train = train


class Auto3DSeg(Driver):
    """The example template, with the toy network."""

    score = "val/acc"

    def __init__(self, folder):
        from monai.apps.auto3dseg import BundleGen

        from monai_ddp_ext.auto3dseg import algos

        super().__init__(folder)
        self.algo_folder = self.work / "tissue_0"
        self.state_dir = self.algo_folder / "monai_ddp" / "train"
        self.mlruns = self.algo_folder / "model" / "mlruns"
        cases = [
            {"image": name, "label": f"labels/final/{name}", "fold": int(number >= toy.VALIDATED)}
            for number, name in enumerate(toy.CASES)
        ]
        (self.studies / "datalist.json").write_text(json.dumps({"training": cases}))
        source, stats = self.work / "input.json", self.work / "datastats.json"
        source.write_text(json.dumps({"dataroot": str(self.studies), "datalist": str(self.studies / "datalist.json")}))
        stats.write_text(json.dumps({"stats_summary": {"label_stats": {"labels": [0, 1, 2]}}}))
        entries = algos(ROOT / "apps" / "auto3dseg" / "templates", workers=self.workers)
        generator = BundleGen(str(self.work), entries, data_stats_filename=str(stats), data_src_cfg_name=str(source))
        generator.generate(str(self.work), num_fold=1, allow_skip=False)
        network = {"_target_": "tests.matrix.toy.WatchingNet", "done": "$@start_epoch + bool(@pretrained_ckpt_name)"}
        self._configure(num_epochs=toy.EPOCHS, network=network)

    def saved_algo(self):
        from monai.apps.auto3dseg import import_bundle_algo_history

        (only,) = import_bundle_algo_history(str(self.work), only_trained=False)
        return only

    def train(self, store):
        settings = {"store": store, "cases": self.cases, "memory": self.memory}
        self.saved_algo()["algo_instance"].train({f"ddp_ext.{name}": value for name, value in settings.items()})

    def move_cases(self):
        super().move_cases()
        self._configure(data_file_base_dir=str(self.studies), data_list_file_path=str(self.studies / "datalist.json"))

    def _configure(self, **settings):
        path = self.algo_folder / "configs" / "hyper_parameters.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | settings, sort_keys=False))
