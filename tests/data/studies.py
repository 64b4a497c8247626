"""Tiny cases, the ways in which one goes bad, and a worker's examination of an error without a supervisor."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nibabel
import numpy as np

EDGE = 8


def save(path, array):
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)


def volumes(number, shape=(EDGE,) * 3):
    label = np.random.default_rng(number).integers(0, 3, shape).astype(np.uint8)
    return label + np.random.default_rng(number).random(shape, np.float32), label


def write_cases(folder, count=8):
    cases = [{key: str(Path(folder, f"{key}_{n}.nii.gz")) for key in ("image", "label")} for n in range(count)]
    for number, case in enumerate(cases):
        for path, array in zip(case.values(), volumes(number), strict=True):
            save(path, array)
    return cases


def damage(case, kind):
    image, label = volumes(0)
    if kind == "truncated":
        Path(case["image"]).write_bytes(Path(case["image"]).read_bytes()[:900])
    elif kind == "missing label":
        os.remove(case["label"])
    elif kind == "label 7":
        label[1, 2, 3] = 7
        save(case["label"], label)
    elif kind == "empty label":
        save(case["label"], label * 0)
    elif kind == "nan":
        image[1, 2, 3] = np.nan
        save(case["image"], image)
    elif kind == "three channels":
        save(case["image"], np.stack([image] * 3, -1))
    elif kind == "short label":
        save(case["label"], label[..., :6])
    else:
        for path, array in zip(case.values(), volumes(0, (EDGE, EDGE, {"thin": 3, "odd": 7}[kind])), strict=True):
            save(path, array)


def examined(function, *args):
    """The notices of a worker that calls this, with the error under "raised". Forked, since the hooks stay."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_as_worker, function, args).result(120)


def _as_worker(function, args):
    import monai  # noqa: F401

    from monai_ddp_ext import notices
    from monai_ddp_ext.data.failing import hooks

    sent, ended = [], threading.Event()

    def fail(error):
        examine(error)
        sent.append({"raised": repr(error)})
        ended.set()

    def run():
        try:
            function(*args)
        except Exception as error:
            fail(error)
        ended.set()

    notices.send_with(sent.append)
    examine = hooks.install(fail)
    threading.Thread(target=run, daemon=True).start()  # It hangs if SmartCacheDataset's thread has died.
    ended.wait(100)
    return sent


def found(sent, kind="bad_case"):
    return [notice[kind] for notice in sent if kind in notice]
