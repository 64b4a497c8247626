"""A package or an image reader that is not installed, with its install line."""

import re
from dataclasses import replace

from monai_ddp_ext.diagnose.logs.patterns.cases import UNREADABLE, file_in
from monai_ddp_ext.diagnose.logs.patterns.pattern import Advice, ErrorPattern, ErrorText

# What `pip install` takes, for a module that is named otherwise.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "cv2": "opencv-python",
    "dicomweb_client": "dicomweb-client",
    "generative": "monai-generative",
    "ignite": "pytorch-ignite",
    "nrrd": "pynrrd",
    "openslide": "openslide-python openslide-bin",
    "pkg_resources": "'setuptools<81'",
    "distutils": "setuptools",
    "cucim": "cucim-cu12",
    "cupy": "cupy-cuda12x",
    "pynvml": "nvidia-ml-py",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "torch.utils.tensorboard": "tensorboard",
    "yaml": "pyyaml",
}
# MONAI's optional packages, and others that trainings use. Any other name may be the user's own module.
_SAME_NAME = re.compile(
    r"clearml|einops|fire|gdown|h5py|huggingface_hub|imagecodecs|itk|jsonschema|lmdb|lpips|matplotlib|mlflow|monai"
    r"|monailabel|nibabel|nni|nnunetv2|numpy|onnx|onnxruntime|optuna|pandas|psutil|pyamg|pydicom|pytorch_lightning"
    r"|requests|scipy|SimpleITK|tensorboard|tensorboardX|tifffile|timm|torch|torchio|torchvision|tqdm|transformers"
    r"|wandb|zarr"
)
_MODULE = re.compile(
    r"No module named \W?([\w.]*\w)|required package \W?([\w.]*\w)|OptionalImportError\W+(?:from|import) ([\w.]*\w)"
)
# A file's suffixes, the readers that take them, and what to install.
_READERS = (
    (r"\.nii(\.gz)?", "Nibabel|ITK", "nibabel"),
    (r"\.nrrd", "Nrrd|ITK", "pynrrd"),
    (r"\.(dcm|ima)", "Pydicom|ITK", "pydicom"),
    (r"\.(png|jpe?g|bmp)", "PIL|ITK", "pillow"),
    (r"\.(mh[ad]|nhdr|tiff?|hdr|img|mnc|gipl|vtk)", "ITK", "itk"),
)


def _install(error: ErrorText) -> Advice:
    if not (found := _MODULE.search(error.whole)):
        return Advice()
    module = found[found.lastindex or 0]
    top = module.partition(".")[0]
    if "is not a package" in error.message:
        return Advice(f"A file named {top}.py hides the package of that name. Rename that file.")
    if name := _DISTRIBUTIONS.get(module) or _DISTRIBUTIONS.get(top) or (_SAME_NAME.fullmatch(top) and top):
        return Advice(f"In the environment that trains, run: pip install {name}")
    return Advice(
        f"If {top} is your own code, start from the folder that holds it, or add that folder to PYTHONPATH. If it is a "
        f"package of that name, run in the environment that trains: pip install {top}"
    )


def _reader(error: ErrorText) -> Advice:
    """MONAI lists the readers that it has. If one of them takes this format, the file is at fault."""
    file, registered = file_in(error) or "", error.whole.partition("registered")[2]
    for suffix, readers, package in _READERS:
        if re.search(rf"{suffix}$", file, re.IGNORECASE):
            if re.search(rf"({readers})Reader", registered):
                return replace(UNREADABLE.advice(error), cause="bad_case")
            return Advice(
                f"No installed reader takes {file}. In the environment that trains, run: pip install {package}"
            )
    if not file or ("ITKReader" not in registered and "." not in file[-8:]):
        return Advice(
            f"No installed reader takes {file or 'the file'}. Check its path. Then run: pip install nibabel (for "
            "NIfTI), or pip install itk (for a DICOM folder and most other formats)."
        )
    return Advice(
        f"No reader takes {file}. Remove it from the data list if it is no image; otherwise run: pip install itk",
        "bad_case",
        file,
    )


PATTERNS = (
    ErrorPattern("missing_package", r"(LoadImage )?can ?not find (a )?suitable reader for", remedy=_reader),
    ErrorPattern(
        "missing_package",
        r"cannot find a suitable writer for|No ImageWriter backend found",
        remedy="No installed writer takes this format. Check output_ext, and run: pip install nibabel itk pillow",
    ),
    ErrorPattern(
        "missing_package",
        r"No module named|\bOptionalImportError\b|required package \S+ is not installed",
        remedy=_install,
    ),
    ErrorPattern("missing_package", r"^(Import|ModuleNotFound)Error.{0,300}(pip install|not installed|Please install)"),
)
