"""For each training of the MONAI model zoo: made-up cases, and the overrides that shrink it to seconds on a CPU."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.bundle import ConfigParser
from PIL import Image

from monai_ddp_ext.bundle.config import read_config, target, walk

TRAIN, VALIDATE = 3, 3  # Neither divides by two.


@dataclass
class Recipe:
    bundle: str
    data: object
    """Called with a folder, the config and the size. It writes the cases, and returns overrides that name them."""
    size: int = 32
    overrides: dict = field(default_factory=dict)
    configs: tuple = ("train", "multi_gpu_train")
    stage: str = ""

    @property
    def name(self):
        return f"{self.bundle}:{self.stage}" if self.stage else self.bundle

    def files(self, zoo):
        return [str(next((zoo / self.bundle / "configs").glob(f"{name}.*"))) for name in self.configs]

    def prepare(self, zoo, folder):
        """Write the data into `folder`, which becomes `bundle_root`, and return all overrides."""
        folder.mkdir(parents=True, exist_ok=True)
        as_written = ConfigParser.load_config_files(self.files(zoo))  # A macro's copy follows its original.
        overrides = {"bundle_root": str(folder), **shrunk(as_written, self.size), **self.overrides}
        return overrides | self.data(folder, read_config(self.files(zoo), overrides), self.size)


def shrunk(config, size):
    """One epoch with a validation, small patches and batches, and no loader processes."""
    overrides = {}
    for key, value in walk(config):
        name = target(value)
        changes = {"max_epochs": 1, "batch_size": 2, "num_samples": 1, "sw_batch_size": 1, "persistent_workers": False}
        changes |= {"num_workers": 0 if name.endswith("DataLoader") else 1, "pin_memory": False, "amp": False}
        if name == "ValidationHandler":
            changes["interval"] = 1
        if name.endswith("DataLoader") and value.get("batch_size") == 1:
            del changes["batch_size"]
        for sized in ("spatial_size", "roi_size"):
            if name and isinstance(sides := value.get(sized), list) and all(isinstance(side, int) for side in sides):
                changes[sized] = [size] * len(sides)
        overrides |= {f"{key}::{option}": new for option, new in changes.items() if name and option in value}
    return overrides


def blob(shape, seed):
    """A bright box in noise, and its mask."""
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(side // 4 + seed % 3, side * 3 // 4) for side in shape)] = 1
    return np.random.default_rng(seed).integers(20, 80, shape) + 100.0 * mask, mask


def write_volume(path, array, spacing=(1, 1, 1)):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array.astype(np.float32), np.diag([*spacing, 1])), path)
    return str(path)


def split(cases, config):
    if "train_sub" in config:
        return {"train_sub": cases[:TRAIN], "val_sub": cases[TRAIN:]}
    if "train_datalist" in config:
        return {"train_datalist": cases[:TRAIN], "val_datalist": cases[TRAIN:]}
    if "train_dict" in config:
        return {"train_dict": cases[:TRAIN], "val_dict": cases[TRAIN:]}
    return {"train#dataset#data": cases[:TRAIN], "validate#dataset#data": cases[TRAIN:]}


def volumes(folder, config, size, channels=1):
    resampled = (value["pixdim"] for _, value in walk(config) if target(value) == "Spacingd")
    spacing = next((pixdim for pixdim in resampled if isinstance(pixdim, list)), [1.5] * 3)
    cases = []
    for number in range(TRAIN + VALIDATE):
        image, mask = blob((size,) * 3, number)
        if channels > 1:
            images = [write_volume(folder / f"image{number}_{n}.nii", image + n, spacing) for n in range(channels)]
        else:
            images = write_volume(folder / f"image{number}.nii", image, spacing)
        cases.append({"image": images, "label": write_volume(folder / f"label{number}.nii", mask, spacing)})
    return split(cases, config)


def brats(folder, config, size):
    return volumes(folder, config, size, channels=4)


def dints(folder, config, size):
    """The searched architecture is a download. In the one that stands in, each depth goes straight through."""
    blocks, depths = config["dints_space"]["num_blocks"], config["dints_space"]["num_depths"]
    paths = 3 * depths - 2
    codes = {
        "node_a": torch.ones(blocks + 1, depths),
        "arch_code_a": [[int(path % 3 == 0) for path in range(paths)]] * blocks,
        "arch_code_c": [[1] * paths] * blocks,
    }
    (folder / "models").mkdir(exist_ok=True)
    torch.save(codes, folder / "models" / "search_code_18590.pt")
    return volumes(folder, config, size)


def pictures(folder, config, size, colour=True, classes=0):
    cases = []
    for number in range(TRAIN + VALIDATE):
        image, mask = blob((size, size), number)
        Image.fromarray(image.astype(np.uint8)).convert("RGB" if colour else "L").save(folder / f"image{number}.png")
        Image.fromarray(mask).save(folder / f"label{number}.png")
        label = number % classes if classes else str(folder / f"label{number}.png")
        case = {"image": str(folder / f"image{number}.png"), "label": label}
        cases.append(case | ({"mask_value": 1} if "dataset_json" in config else {}))
    return split(cases, config)


def grey_classes(folder, config, size):
    return pictures(folder, config, size, colour=False, classes=4)


def frames(folder, config, size):
    (folder / "label").mkdir(exist_ok=True)
    for name, cases in pictures(folder, config, size, classes=2).items():
        (folder / "label" / name.replace("dict", "samples.json")).write_text(json.dumps(cases))
    return {}


def nuclei(folder, config, size):
    cases = []
    for number in range(TRAIN + VALIDATE):
        image, mask = blob((size + 16,) * 2, number)
        arrays = {"image": np.dstack([image] * 3), "label_inst": mask[..., None], "label_type": mask[..., None]}
        for key, array in arrays.items():
            np.save(folder / f"{key}{number}.npy", array.astype(np.uint8 if key == "image" else np.int32))
        cases.append({key: str(folder / f"{key}{number}.npy") for key in arrays})
    return split(cases, config)


def slide(folder, config, size):
    import tifffile

    (folder / "training" / "images").mkdir(parents=True, exist_ok=True)
    image = np.dstack([blob((256, 256), 0)[0]] * 3).astype(np.uint8)
    tifffile.imwrite(folder / "training" / "images" / "slide.tif", image, tile=(128, 128), photometric="rgb")
    for name in ("training", "validation"):
        rows = [f"slide,{100 + n},{100 + n}," + ",".join("010101010") for n in range(3)]
        (folder / f"{name}.csv").write_text("\n".join(rows))
    return {"dataset_dir": str(folder)}


def decathlon(folder, config, size):
    task = folder / "Task01_BrainTumour"
    names = [f"case{number}.nii" for number in range(TRAIN)]
    for number, name in enumerate(names):
        write_volume(task / name, np.stack([blob((size,) * 3, number)[0]] * 4, axis=-1), config.get("spacing", [1] * 3))
    facts = ("name", "description", "reference", "licence", "tensorImageSize", "modality", "labels", "numTraining")
    listing = dict.fromkeys((*facts, "numTest"), "") | {"training": [{"image": name, "label": name} for name in names]}
    (task / "dataset.json").write_text(json.dumps(listing))
    overrides = {"dataset_dir": str(folder)}
    if "load_autoencoder" in config:  # The first stage's result, in the layout that is saved today.
        (folder / "models").mkdir(exist_ok=True)
        weights = ConfigParser({**config, "imports": []}).get_parsed_content("autoencoder_def").state_dict()
        torch.save(weights, folder / "models" / "model_autoencoder.pt")
    return overrides


def latents(folder, config, size):
    """MAISI fine-tunes downloaded networks. Newly initialised ones stand in."""
    parser = ConfigParser({**config, "imports": []})
    unet, controlnet = (parser.get_parsed_content(key) for key in ("diffusion_unet_def", "controlnet_def"))
    for weights in unet.parameters():  # Its last layer starts at zero, which would let no gradient through.
        weights.data.add_(0.01)
    torch.save({"unet_state_dict": unet.state_dict(), "scale_factor": torch.tensor(1.0)}, folder / "unet.pt")
    torch.save({"controlnet_state_dict": controlnet.state_dict()}, folder / "controlnet.pt")
    facts = {"dim": [size] * 3, "spacing": [1, 1, 1], "top_region_index": [1, 0, 0, 0]}
    cases = [
        {
            "image": write_volume(folder / f"image{n}.nii", np.stack([blob((size // 4,) * 3, n)[0] / 99] * 4, axis=-1)),
            "label": write_volume(folder / f"label{n}.nii", blob((size,) * 3, n)[1]),
            "bottom_region_index": [0, 0, 0, 1],
            **facts,
        }
        for n in range(TRAIN)
    ]
    paths = {"trained_diffusion_path": folder / "unet.pt", "trained_controlnet_path": folder / "controlnet.pt"}
    return {"train_datalist": cases, **{key: str(path) for key, path in {**paths, "dataset_dir": folder}.items()}}


def hands(folder, config, size):
    for number in range(4):
        Image.fromarray(blob((64, 64), number)[0].astype(np.uint8)).save(Path(folder, f"{number}.jpeg"))
    return {"dataset_dir": str(folder)}


def _generative(bundle, dimensions):
    small = {"autoencoder_def#channels": [32, 32, 32], "autoencoder_def#num_res_blocks": 1}
    small |= {"train_patch_size": [32] * dimensions, "train#dataset#val_frac": 0}
    first = ("train_autoencoder", "multi_gpu_train_autoencoder")
    second = ("train_autoencoder", "train_diffusion", "multi_gpu_train_autoencoder", "multi_gpu_train_diffusion")
    levels = 3 if dimensions == 3 else 4
    unet = {"network_def#channels": [32] * levels, "network_def#num_head_channels": [0] + [32] * (levels - 1)}
    unet |= {"network_def#num_res_blocks": 1, "latent_shape": ["@latent_channels"] + [8] * dimensions}
    return [
        Recipe(bundle, decathlon, 32, small | {"train#trainer#d_train_steps": 1}, first, "autoencoder"),
        Recipe(bundle, decathlon, 32, small | unet, second, "diffusion"),
    ]


# Some bundles predate MONAI 1.5, whose squared Dice takes only float labels and whose SwinUNETR has no img_size.
_PLAIN_DICE = {"loss#squared_pred": False}
_SWIN = {"_target_": "SwinUNETR", "in_channels": 1, "out_channels": 14, "feature_size": 12, "use_checkpoint": True}
_DINTS = {"dints_space#channel_mul": 0.25, "dints_space#num_blocks": 2}
_DENSE = {"network_def#block_config": [1, 1], "network_def#growth_rate": 4, "network_def#init_features": 8}
_MAISI = {
    f"{network}_def#{option}": value
    for network in ("diffusion_unet", "controlnet")
    for option, value in {"num_channels": [32] * 4, "num_res_blocks": 1, "use_flash_attention": False}.items()
}

RECIPES = [
    Recipe("spleen_ct_segmentation", volumes),
    Recipe("pancreas_ct_dints_segmentation", dints, 32, _DINTS),
    Recipe("segmentation_template", volumes, 16),
    Recipe("classification_template", grey_classes, 32, _DENSE),
    Recipe("multi_organ_segmentation", dints, 32, _DINTS),
    Recipe("brats_mri_segmentation", brats, 16, _PLAIN_DICE),
    Recipe("endoscopic_inbody_classification", frames, 64, {"network_def#layers": [1, 1, 1, 1]}),
    Recipe("endoscopic_tool_segmentation", pictures, 64),
    Recipe("pathology_nuclei_classification", pictures, 32, _DENSE),
    Recipe("pathology_nuclick_annotation", pictures, 32, _PLAIN_DICE),
    Recipe("pathology_nuclei_segmentation_classification", nuclei, 256, {"train#dataloader#batch_size": 1}),
    Recipe(
        "pathology_tumor_detection",
        slide,
        overrides={"wsi_reader": "TiffFile", "region_size": [96, 96], "patch_size": [32, 32]}
        | {"network_def#pool": ["avg", {"kernel_size": 1}]},
    ),
    Recipe("spleen_deepedit_annotation", volumes, 32, {"spatial_size": [64, 32, 32], "network_def#filters": [4] * 6}),
    Recipe("swin_unetr_btcv_segmentation", volumes, 64, {"network_def": _SWIN}),
    Recipe("wholeBody_ct_segmentation", volumes, 16, {"network_def#init_filters": 8}),
    Recipe("vista3d", volumes, 32, {"patch_size": [32] * 3} | _PLAIN_DICE),
    Recipe("maisi_ct_generative", latents, 32, _MAISI | {"epochs": 1}),
    *_generative("brats_mri_axial_slices_generative_diffusion", 2),
    *_generative("brats_mri_generative_diffusion", 3),
    Recipe("renalStructures_UNEST_segmentation", volumes, 96, {"train#dataloader#batch_size": 1}),
    Recipe("wholeBrainSeg_Large_UNEST_segmentation", volumes, 96, {"validate#dataloader#batch_size": 1}),
    # These have no multi-GPU config.
    Recipe("mednist_gan", hands, configs=("train",)),
    Recipe("spleen_ct_segmentation", volumes, configs=("train",), stage="alone"),
]
