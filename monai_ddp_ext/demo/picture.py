"""The demo's picture: one validation case, and the curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from monai_ddp_ext.demo.history import Run

_TISSUES = ListedColormap(["#00000000", "#e69f00", "#56b4e9"])


def draw(
    path: Path, volumes: Sequence[np.ndarray], run: Run, restarts: Sequence[float], title: str, footnote: str
) -> None:
    """`volumes` are the image, its label and the prediction. `restarts` are the epochs that training went on from."""
    figure = Figure(figsize=(10, 7.2), layout="constrained")
    axes = figure.subplot_mosaic("AABBCC;DDDEEE")
    image, label, prediction = (np.squeeze(volume) for volume in volumes)
    at = int(np.count_nonzero(label, axis=(1, 2)).argmax())
    for panel, name, overlay in (("A", "Image", None), ("B", "Label", label), ("C", "Prediction", prediction)):
        axes[panel].imshow(image[at], cmap="gray", origin="lower")
        if overlay is not None:
            axes[panel].imshow(
                overlay[at], cmap=_TISSUES, vmin=0, vmax=2, alpha=0.6, origin="lower", interpolation="none"
            )
        axes[panel].set_title(name)
        axes[panel].set_axis_off()

    steps, losses = np.array(run.curves["Loss"]).T
    axes["D"].plot(steps / steps[-1] * run.curves["train_mean_dice"][-1][0], losses, color="#555555")
    axes["D"].set(title="Training loss")
    for key, name in (("train_mean_dice", "training"), ("val_mean_dice", "validation")):
        axes["E"].plot(*np.array(run.curves[key]).T, marker="o", label=name)
    axes["E"].set(title="Dice", ylim=(0, 1))
    for panel in "DE":
        for epoch in restarts:
            axes[panel].axvline(epoch, color="#d55e00", linestyle="--", label="worker killed; resumed here")
        axes[panel].set_xlabel("Epoch")
        axes[panel].xaxis.set_major_locator(MaxNLocator(integer=True))
        axes[panel].spines[["top", "right"]].set_visible(False)
    axes["E"].legend(loc="lower right", frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel(footnote, fontsize=8, color="#555555", parse_math=False)
    figure.savefig(path, dpi=90)
