"""Auto3DSeg on real GPUs. The stock dints and swinunetr templates predict only with CUDA."""

import pytest
import torch

from monai_ddp_ext.auto3dseg import algos
from monai_ddp_ext.errors import TrainingFailed
from tests.auto3dseg.helping import SPARE_HEAD, TEMPLATES, WATCHED, analysed, checksums, generate, report_of, watch
from tests.auto3dseg.stock_templates import SMALL, stock_template

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return tmp_path_factory.mktemp("analysis")


@pytest.fixture(scope="module")
def analysis(cases):
    return analysed(cases, count=9, edge=32)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@needs_two
def test_chosen_gpus_are_one_training_through_a_kill(analysis, tmp_path):
    watch(tmp_path, fault="kill:1:4")
    algo = generate(tmp_path, algos(TEMPLATES, gpus=[GPUS - 1, GPUS - 2]), analysis)
    algo.train({"num_epochs": 3, "optimizer": WATCHED, **SPARE_HEAD})
    devices = [worker["device"] for worker in report_of(algo.output_path)["attempts"][-1]["workers"]]
    assert devices == [f"GPU {GPUS - 1}", f"GPU {GPUS - 2}"]
    assert checksums(tmp_path, attempt=1, rank=0) == checksums(tmp_path, attempt=1, rank=1)


@needs_two
def test_a_gpu_that_another_job_has_filled_is_named(analysis, tmp_path):
    algo = generate(tmp_path, algos(TEMPLATES, gpus="0,1"), analysis)
    held = torch.empty(torch.cuda.mem_get_info(1)[0] - 2**30, dtype=torch.uint8, device="cuda:1")
    try:
        with pytest.raises(TrainingFailed, match=r"worker 1 \(GPU 1\).*out of GPU memory"):
            algo.train({"network#init_filters": 512})
    finally:
        del held
        torch.cuda.empty_cache()


@pytest.mark.extended
@pytest.mark.parametrize("name", SMALL)
def test_a_stock_template_trains_and_predicts(name, cases, analysis, tmp_path):
    watch(tmp_path)
    workers = min(GPUS, 2)
    algo = stock_template(name, tmp_path / "work", analysis, workers=workers)
    # Inference builds its network from the config, so that keeps its size.
    params = {key: value for key, value in SMALL[name].items() if not key.startswith("network#")}
    algo.train(params, **({"search": True} if name == "dints" else {}))
    assert checksums(tmp_path, rank=0) == checksums(tmp_path, rank=workers - 1)
    assert 0 <= algo.get_score() <= 1
    (prediction,) = algo.predict([{"image": str(cases / "cases" / "icbm_08.nii.gz")}])
    assert prediction.shape[-3:] == (32, 32, 32)
