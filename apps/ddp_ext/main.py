"""Runs the MONAI Label app named by `--conf ddp_ext.app`, unedited, with resilient training."""

from monailabel.interfaces.app import MONAILabelApp

from monai_ddp_ext.label.wrapper import wrap_app


class Wrapper(MONAILabelApp):
    def __new__(cls, app_dir: str, studies: str, conf: dict[str, str]) -> MONAILabelApp:
        return wrap_app(app_dir, studies, conf)
