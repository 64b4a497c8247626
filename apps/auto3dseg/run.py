"""Auto3DSeg from analysis to ensemble on blocks of real MRI, with the small template beside this file.

python apps/auto3dseg/run.py WORK_DIR --workers 2
"""

import argparse
import json
from pathlib import Path

from monai.apps.auto3dseg import AutoRunner

from monai_ddp_ext.auto3dseg import algos
from monai_ddp_ext.demo.cases import CAVEAT, CREDIT, cut_cases

TEMPLATES = Path(__file__).resolve().parent / "templates"


def write_cases(folder: Path, count: int = 9, edge: int = 32) -> dict:
    """Two folds and one case to predict, unless they are there already. Returns AutoRunner's input."""
    datalist = folder / "datalist.json"
    if not datalist.exists():
        cut_cases(folder, count, (edge,) * 3)
        *names, last = sorted(path.name for path in folder.glob("*.nii.gz"))
        training = [{"image": name, "label": f"labels/final/{name}", "fold": at % 2} for at, name in enumerate(names)]
        datalist.write_text(json.dumps({"training": training, "testing": [{"image": last}]}))
    return {"modality": "mri", "dataroot": str(folder.resolve()), "datalist": str(datalist)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--workers", default="auto")
    parser.add_argument("--gpus", default="all")
    args = parser.parse_args()

    chosen = algos(TEMPLATES, workers=args.workers, gpus=args.gpus)
    AutoRunner(str(args.work_dir), write_cases(args.work_dir / "cases"), algos=chosen).run()
    print(f"The prediction is in {args.work_dir / 'ensemble_output'}.\n{CAVEAT}\n{CREDIT}")


if __name__ == "__main__":
    main()
