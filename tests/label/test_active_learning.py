"""Rounds of labelling and training on a real server, with what goes wrong in a lab."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from monailabel.client import MONAILabelClient

from monai_ddp_ext.demo.cases import cut_cases, read
from monai_ddp_ext.publishing.decision import MARGIN
from monai_ddp_ext.publishing.store import ModelStore
from tests.label.hosting import TinyServer, edit_volume, swap_segments

pytestmark = pytest.mark.extended

REQUEST = {"max_epochs": 6, "val_split": 0.3}


class Lab:
    """Sixteen images, of which six have labels at first."""

    def __init__(self, folder, conf=None):
        self.server, self.truth = TinyServer(folder, conf), folder / "truth"
        shutil.rmtree(self.server.studies)
        cut_cases(self.server.studies, count=16, block=(12, 16, 16))
        self.labels = self.server.studies / "labels" / "final"
        shutil.copytree(self.labels, self.truth)
        self.names = sorted(path.name for path in self.truth.iterdir())
        self.unlabelled = self.names[6:]
        for name in self.unlabelled:
            (self.labels / name).unlink()
        self.store = ModelStore(self.server.app / "model" / "two.pt")

    def label_one_more(self):
        name = self.unlabelled.pop()
        MONAILabelClient(self.server.url).save_label(name.removesuffix(".nii.gz"), str(self.truth / name))

    def side(self, side):
        cases = json.loads((self.server.folder("two").parent / "validation_split.json").read_text())["cases"]
        return {name for name in self.names for file, sides in cases.items() if file.endswith(name) and side in sides}

    def dice(self, names=None):
        """Of what the server's inference gives, for each case."""
        scores, path = {}, self.truth.with_name("prediction.nii.gz")
        for name in names or self.names:
            self.server.infer("two", name.removesuffix(".nii.gz"), path)
            ours, truth = read(path), read(self.truth / name)
            pairs = [(ours == label, truth == label) for label in (1, 2) if (truth == label).any()]
            scores[name] = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
        return scores


@contextmanager
def damaged(paths, damage):
    contents = {path: path.read_bytes() for path in paths}
    for path in paths:
        damage(path)
    yield
    for path, content in contents.items():
        path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:1000])


def put_nan(path):
    edit_volume(path, lambda image: np.where(np.indices(image.shape).sum(0) == 0, np.nan, image).astype(np.float32))


def mean(scores, names):
    return np.mean([scores[name] for name in names])


@pytest.mark.timeout(2400)
def test_ten_rounds(tmp_path):
    lab = Lab(tmp_path)
    with lab.server as server:
        assert "No model was served before" in server.train("two", {**REQUEST, "max_epochs": 15})["details"][-1]
        dice, said = lab.dice(), {}
        for number in range(2, 11):
            train, val = sorted(lab.side("training")), lab.side("validation")
            lab.label_one_more()
            files, damage = {
                3: ([server.studies / train[0]], truncate),
                4: ([server.studies / train[1]], put_nan),
                6: ([lab.labels / name for name in train], swap_segments),
                9: ([server.studies / min(val)], truncate),
            }.get(number, ([], None))
            trial = {"name": "trial", "pretrained": False, "max_epochs": 1} if number == 8 else {}
            if number == 5:
                server.plan_fault("SIGKILL", rank=1, phase="train", epoch=3)
            with damaged(files, damage):
                status = server.train("two", {**REQUEST, **trial})
            said[number] = "\n".join(status["details"][-6:])
            print(f"\nRound {number}: {status['status']}\n{said[number]}")
            if damage in (truncate, put_nan):
                assert files[0].name in "\n".join(status["details"]), said[number]
            else:
                assert status["status"] == "DONE", said[number]

            assert set(train) <= lab.side("training") and val <= lab.side("validation")
            val = lab.side("validation")
            before, dice = dice, lab.dice()
            compared = val - {path.name for path in files}
            assert mean(dice, compared) >= mean(before, compared) - MARGIN
            assert all(tensor.isfinite().all() for tensor in torch.load(lab.store.served).values())

    assert "Training finished after 1 restart" in said[5]
    assert "is held back" in said[6] and "is held back" in said[8]
    assert "started from the served model" in said[7]
    assert len(val) == round(0.3 * 15 - 0.01)
    index = lab.store.read()
    served = index.get(index.history[-1])
    assert served.case_scores == pytest.approx({name: dice[name] for name in served.validation_cases}, abs=1e-3)
    assert served.mlflow["run_id"] and served.settings["val_split"] == 0.3


def test_stock_serves_the_model_of_swapped_labels(tmp_path):
    lab = Lab(tmp_path, {"ddp_ext": "false"})
    with lab.server as server:
        request = {**REQUEST, "max_epochs": 15, "tracking": "None"}
        server.trained("two", **request)
        before = lab.dice()
        for label in lab.labels.iterdir():
            swap_segments(label)
        server.trained("two", **request)
        assert mean(lab.dice(), lab.names) < mean(before, lab.names) - 0.1


@pytest.mark.parametrize(("model", "mode"), [("one", "auto"), ("three", "auto"), ("two", "static_graph")])
def test_scoring_the_served_model_changes_no_bit_of_the_training(tmp_path, model, mode):
    with TinyServer(tmp_path, {"ddp_ext.mode": mode}) as server:
        outcomes = []
        for name in ("first", "second"):
            server.trained(model, name=name, max_epochs=2, val_split=0.25, early_stop_patience=1)
            final = torch.load(server.folder(model, name) / "checkpoint_final.pt")
            (run,) = server.runs(model, name)
            outcomes.append(({key: tensor.tolist() for key, tensor in final.items()}, run.curves))
        assert server.output().count("Before training, version 1 has") == 1
        assert outcomes[0] == outcomes[1]
