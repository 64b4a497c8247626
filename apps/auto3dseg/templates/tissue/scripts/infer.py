"""What Auto3DSeg's ensemble calls."""

import torch
from monai.bundle import ConfigParser
from monai.transforms import Compose, Invertd, LoadImaged, NormalizeIntensityd


class InferClass:
    def __init__(self, config_file, **_):
        setting = ConfigParser(ConfigParser.load_config_files(config_file)).get_parsed_content
        weights = setting("pretrained_ckpt_name") or f"{setting('ckpt_path')}/model.pt"
        self.network = setting("network").eval()
        self.network.load_state_dict(torch.load(weights, map_location="cpu")["state_dict"])

    @torch.no_grad()
    def infer(self, image_file):
        load = Compose(
            [LoadImaged("image", ensure_channel_first=True), NormalizeIntensityd("image", channel_wise=True)]
        )
        case = load(image_file)
        case["pred"] = self.network(case["image"][None])[0].softmax(0)
        return Invertd("pred", load, orig_keys="image")(case)["pred"]
