"""The demo's steps, in order."""

import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from textwrap import shorten

from monai_ddp_ext.demo import cases, history, picture
from monai_ddp_ext.demo.server import Server
from monai_ddp_ext.devices import inventory
from monai_ddp_ext.errors import TrainingFailed
from monai_ddp_ext.label.scaffold import shipped_app, write_wrapper
from monai_ddp_ext.status.files import PAGE_FILE

MODEL = "brain_tissue"
EPOCHS = 15
KILL_IN_EPOCH = 6
_WORTH_SHOWING = re.compile(r"\(monai_ddp_ext[\w.:]*\) - (?!.*Using Device|New Model)(.*)")
_RESUMED = re.compile(r"Resuming after (?:step (\d+) of (\d+) in )?epoch ([1-9]\d*)")
_VALIDATED = re.compile(r"Epoch\[(\d+)\] Metrics -- val_mean_dice: ([\d.]+)")


def run_demo(out: Path, studies: Path | None, say: Callable[[str], None]) -> None:
    own_cases = studies is not None and studies.exists() and any(studies.iterdir())
    if studies and own_cases:
        cases.check_cases(studies)
    out.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=time.strftime("run_%Y%m%d_%H%M_"), dir=out))
    studies = studies or work / "studies"
    if not own_cases:
        say(f"Cutting cases from real MRI. {cases.CREDIT}")
        cases.cut_cases(studies)
        say(f"Added a bad case: {cases.add_truncated_case(studies).name} is cut short, as by a failed copy.")

    app = shutil.copytree(shipped_app(MODEL), work / MODEL, ignore=shutil.ignore_patterns("model", "logs", "__py*"))
    folder = app / "model" / MODEL / "train_01"
    write_wrapper(work / "ddp_ext")
    torn = history.write_damaged_store(folder / "mlruns", MODEL)
    say(f"Damaged an old MLflow run: {torn.name} now ends in half a line.")

    say(f"Starting the MONAI Label server. Its log: {work / 'server.log'}")
    conf = {"ddp_ext.app": str(app), "ddp_ext.workers": "2"}
    with Server(work / "ddp_ext", studies, conf, work / "server.log") as server:
        say(f"Asking {server.url} to train on two workers. They take a while to start.")
        # Two workers cannot share one GPU.
        request = {"max_epochs": EPOCHS} | ({"device": "cpu"} if len(inventory().gpus) == 1 else {})
        watcher = _Watcher(server, lambda text: say(shorten(text.replace(f"{folder}/", ""), 200)))
        status = server.train(MODEL, request, watcher)
        watcher()
        if status["status"] != "DONE":
            raise TrainingFailed("\n".join(status.get("details", [])))
        for case in json.loads((folder / "report.json").read_text(encoding="utf-8"))["skipped"]:
            say(f"The report names the case that was left out: {Path(case['file']).name}, since {case['reason']}.")
        listing = server.call("GET", "/datastore/", params={"output": "all"}).json()["objects"]
        labelled = [item for item in listing.items() if "final" in item[1]["labels"] and item[0] != cases.TRUNCATED]
        name, case = labelled[-1]  # The last ones validate.
        say(f"Running inference on {name}, a validation case.")
        image = studies / (name + case["image"]["ext"])
        label = studies / "labels" / "final" / (name + case["labels"]["final"]["ext"])
        prediction = work / f"prediction{case['image']['ext']}"
        server.infer(MODEL, name, prediction)
        resumes = _RESUMED.findall(server.output())
        restarts = [int(epoch) - (1 - int(step) / int(steps) if step else 0) for step, steps, epoch in resumes]

    uri = history.store_uri(folder)
    old, new = history.read_runs(uri)
    dice = max(value for _, value in new.curves["val_mean_dice"])
    say(f"MLflow's client reads the old run ({len(old.curves['train_mean_dice'])} points) and the new ({new.status}).")
    say(f"To browse them: mlflow ui --backend-store-uri '{uri}'")
    footnote = "" if own_cases else f"{cases.CREDIT}\n{cases.CAVEAT}"
    title = f"Two workers, past a damaged store, unused parameters and {len(restarts)} restart: Dice {dice:.2f}"
    volumes = [cases.read(path) for path in (image, label, prediction)]
    picture.draw(out / "demo.png", volumes, new, restarts, title, footnote)
    say(f"Validation Dice: {dice:.3f}. {'' if own_cases else cases.CAVEAT}")
    say(f"The picture: {out / 'demo.png'}")
    say(f"The training's page: {(folder / PAGE_FILE).absolute().as_uri()}")


class _Watcher:
    """Shows the relevant new lines of the server's log, and kills one worker once."""

    def __init__(self, server: Server, say: Callable[[str], None]) -> None:
        self.server, self.say = server, say
        self.lines_seen, self.killed = 0, False

    def __call__(self) -> None:
        lines = self.server.output().split("\n")[:-1]
        for line in lines[self.lines_seen :]:
            if ours := _WORTH_SHOWING.search(line):
                self.say(ours[1])
            elif validated := _VALIDATED.search(line):
                self.say(f"Epoch {validated[1]} of {EPOCHS}: validation Dice {validated[2]}")
            elif f"Epoch: {KILL_IN_EPOCH}/" in line and not self.killed and (worker := self.server.workers().get(1)):
                self.say("Killing worker 1.")
                worker.kill()
                self.killed = True
        self.lines_seen = len(lines)
