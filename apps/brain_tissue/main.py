"""A small MONAI Label app that segments grey and white matter in T1 MRI. It knows nothing of monai-ddp-ext."""

from pathlib import Path
from typing import Any

from lib.tissue import LABELS, TissueInfer, TissueTrain, small_unetr
from monailabel.interfaces.app import MONAILabelApp

MODEL = "brain_tissue"


class BrainTissueApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.model_dir = Path(app_dir, "model")
        self.served = str(self.model_dir / f"{MODEL}.pt")
        self.network = small_unetr()
        super().__init__(app_dir, studies, conf, name="Brain tissue", description="Grey and white matter in T1 MRI")

    def init_infers(self) -> dict[str, Any]:
        return {MODEL: TissueInfer(self.served, self.network)}

    def init_trainers(self) -> dict[str, Any]:
        folder = str(self.model_dir / MODEL)
        return {
            MODEL: TissueTrain(folder, self.network, load_path=self.served, publish_path=self.served, labels=LABELS)
        }
