"""A small instance, and an input, for each network in `monai.networks.nets`."""

from collections.abc import Callable
from typing import Any

import torch
from monai.networks import nets
from torch import nn

# Classes there that are layers, blocks or bases of a network.
PARTS = {
    "BertAttention", "BertMixedLayer", "BertOutput", "BertPreTrainedModel", "HighResBlock", "LPIPSFeatures",
    "MultiModal", "NetLinLayer", "PatchMerging", "PatchMergingV2", "Pooler", "ResNetBlock", "ResNetBottleneck",
    "ScalingLayer", "TopologyConstruction", "TopologyInstance", "TopologySearch",
}  # fmt: skip
DOWNLOADS = {"LPIPS": "it downloads ImageNet weights", "Transchex": "it downloads BERT's weights"}

Entry = tuple[Callable[[], nn.Module], Callable[[], tuple[Any, ...]]]


def images(*shapes: tuple[int, ...]) -> Callable[[], tuple[torch.Tensor, ...]]:
    return lambda: tuple(torch.rand(2, *shape) for shape in shapes)


def entry(name: str, inputs: Any, /, *args: Any, **kwargs: Any) -> tuple[str, Entry]:
    """`inputs` is one image's shape, or a function that makes the inputs. A label may follow the class's name."""
    make = inputs if callable(inputs) else images(inputs)
    return name, (lambda: getattr(nets, name.split()[0])(*args, **kwargs), make)


def dints(space: str) -> nn.Module:
    return nets.DiNTS(getattr(nets, space)(channel_mul=0.25, num_blocks=4, num_depths=3, device="cpu"), 1, 2)


def searched_dints() -> nn.Module:
    """As after a search that kept the two upper depths."""
    paths, operations = [[1, 1, 1, 1, 0, 0, 0]] * 4, [[1] * 7] * 4
    space = nets.TopologyInstance([paths, operations], channel_mul=0.25, num_blocks=4, num_depths=3, device="cpu")
    return nets.DiNTS(space, 1, 2, node_a=torch.tensor([[1, 1, 0]] * 5))


def diffusion(*extra: tuple[int, ...]) -> Callable[[], tuple[torch.Tensor, ...]]:
    return lambda: (*images(FLAT)(), torch.randint(9, (2,)), *images(*extra)())


class Prompted(nn.Module):
    """VISTA3D, given class prompts as in its automatic training phase."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nets.vista3d132(encoder_embed_dim=16)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.network(image, class_vector=torch.tensor([[1]]))


FLAT, RGB, CUBE = (1, 32, 32), (3, 64, 64), (1, 32, 32, 32)
LEVELS = {"channels": (4, 8, 8), "strides": (2, 2)}
CHAIN = {"channels": (4, 8), "strides": (2, 2)}
PLAIN = {"spatial_dims": 2, "in_channels": 1, "out_channels": 2}
COLOUR = {"spatial_dims": 2, "in_channels": 3}
VIT = {"spatial_dims": 2, "hidden_size": 24, "mlp_dim": 24}
LATENT = {"channels": (8, 8), "num_res_blocks": 1, "attention_levels": (False, True), "norm_num_groups": 4}

CATALOGUE: dict[str, Entry] = dict(
    [
        entry("AHNet", (1, 128, 128), spatial_dims=2),
        entry("AttentionUnet", FLAT, **PLAIN, **LEVELS),
        entry("AutoEncoder", FLAT, **PLAIN, **CHAIN),
        entry("AutoencoderKL", FLAT, 2, **LATENT),
        entry("BasicUNet", FLAT, 2),
        entry("BasicUNetPlusPlus", FLAT, 2),
        entry("BasicUNetPlusPlus (deep supervision)", FLAT, 2, deep_supervision=True),
        entry("Classifier", FLAT, FLAT, 2, **CHAIN),
        entry("ControlNet", diffusion((1, 32, 32)), 2, 1, **LATENT, conditioning_embedding_num_channels=(8,)),
        *(
            entry(f"ConvNeXt{size}", FLAT, **PLAIN, depths=(1, 1, 2, 1))
            for size in ("", "Tiny", "Small", "Base", "Large", "XLarge")
        ),
        entry("Critic", FLAT, FLAT, **CHAIN),
        entry("DAF3D", CUBE, 1, 2),
        entry("DecoderOnlyTransformer", lambda: (torch.randint(9, (2, 8)),), 9, 8, 8, 2, 2),
        *(entry(f"DenseNet{depth}", FLAT, **PLAIN) for depth in ("", 121, 169, 201, 264)),
        entry("DiffusionModelUNet", diffusion(), **PLAIN, **LATENT),
        ("DiNTS", (lambda: dints("TopologyInstance"), images(CUBE))),
        ("DiNTS (search)", (lambda: dints("TopologySearch"), images(CUBE))),
        ("DiNTS (a depth left out)", (searched_dints, images(CUBE))),
        entry("Discriminator", FLAT, FLAT, **CHAIN),
        entry("DynUNet", FLAT, 2, 1, 2, (3, 3, 3), (1, 2, 2), (2, 2)),
        entry("DynUNet (deep supervision)", FLAT, 2, 1, 2, (3, 3, 3), (1, 2, 2), (2, 2), deep_supervision=True),
        entry("EfficientNet", RGB, ["r1_k3_s11_e1_i32_o16_se0.25", "r2_k3_s22_e6_i16_o24_se0.25"], image_size=64),
        *(entry(f"EfficientNet{kind}", RGB, "efficientnet-b0", False) for kind in ("BN", "BNFeatures", "Encoder")),
        entry("FlexibleUNet", RGB, 3, 2, "efficientnet-b0"),
        entry("FullyConnectedNet", (8,), 8, 2, (4,)),
        entry("Generator", (8,), (8,), (4, 4, 4), **CHAIN),
        entry("GlobalNet", FLAT, (32, 32), 2, 1, 4, 2),
        entry("HighResNet", FLAT, 2),
        entry("HoVerNet", lambda: (torch.rand(1, 3, 256, 256),)),
        entry("HyenaNDUNETR", (1, 64, 32, 32), 1, 2, (True, False, False, False), feature_size=12),
        entry("LocalNet", FLAT, 2, 1, 4, (0, 1, 2)),
        entry("MaskedAutoEncoderViT", FLAT, 1, 32, 8, **VIT, decoder_hidden_size=24, decoder_mlp_dim=24),
        entry("MedNeXt", FLAT, 2, 4),
        entry("MILModel", (2, *RGB), 2, pretrained=False),
        entry("MultiScalePatchDiscriminator", (1, 64, 64), 2, 2, 2, 4, 1),
        entry(
            "NaViT", lambda: ([[torch.rand(FLAT), torch.rand(1, 16, 32)]],), 32, 8, 2, 24, 24, 2, 2, 1, spatial_dims=2
        ),
        ("NetAdapter", (lambda: nets.NetAdapter(nets.resnet10(spatial_dims=2), 2, pool=None), images(RGB))),
        entry("PatchDiscriminator", (1, 64, 64), 2, 4, 1),
        entry("Quicknat", FLAT, num_filters=8),
        entry("Regressor", FLAT, FLAT, (2,), **CHAIN),
        entry("RegUNet", FLAT, 2, 1, 4, 2),
        entry("ResNet", RGB, "basic", [1, 1, 1, 1], [4, 4, 8, 8], spatial_dims=2),
        *(entry(f"ResNet{kind}", FLAT, "resnet10", False, 2) for kind in ("Encoder", "Features")),
        entry("SegResNet", FLAT, 2),
        entry("SegResNetDS", FLAT, 2, 8),
        entry("SegResNetDS2", FLAT, 2, 8),
        entry("SegResNetVAE", FLAT, (32, 32), spatial_dims=2),
        entry("SENet", RGB, 2, 3, "se_resnet_bottleneck", (1, 1, 1, 1), 1, 16),
        *(
            entry(f"SE{kind}", RGB, **COLOUR)
            for kind in ("Net154", "ResNet50", "ResNet101", "ResNet152", "ResNext50", "ResNext101")
        ),
        entry("SPADEAutoencoderKL", images(FLAT, (2, 32, 32)), 2, 2, **LATENT),
        entry("SPADEDiffusionModelUNet", diffusion((2, 32, 32)), **PLAIN, label_nc=2, **LATENT),
        entry("SPADENet", images((2, 32, 32), FLAT), 2, 1, 1, 2, (32, 32), [8, 16], z_dim=8),
        entry("SwinUNETR", (1, 64, 64), **PLAIN, feature_size=12),
        entry("SwinUNETR (checkpointing)", (1, 64, 64), **PLAIN, feature_size=12, use_checkpoint=True),
        entry("TorchVisionFCModel", RGB, pool=None),
        entry("UNet", FLAT, **PLAIN, **LEVELS),
        entry("UNETR", FLAT, 1, 2, 32, 4, **VIT),
        entry("VarAutoEncoder", FLAT, 2, FLAT, 1, 2, **CHAIN),
        entry("VarFullyConnectedNet", (8,), 8, 8, 2, (4,), (4,)),
        ("VISTA3D (class prompts)", (Prompted, lambda: (torch.rand(1, *CUBE),))),
        entry("ViT", FLAT, 1, 32, 16, **VIT),
        entry("ViTAutoEnc", FLAT, 1, 32, 16, **VIT),
        entry("VNet", FLAT, 2),
        entry("VoxelMorph", images(FLAT, FLAT), spatial_dims=2),
        entry("VoxelMorphUNet", (2, 32, 32), 2, 2, 4, (4, 4, 4, 4), (4,)),
        entry("VQVAE", FLAT, 2, 1, 1),
    ]
)


def uncovered() -> list[str]:
    """Networks of the installed MONAI that this file does not know."""
    classes = {item.__name__ for item in vars(nets).values() if isinstance(item, type) and issubclass(item, nn.Module)}
    return sorted(classes - PARTS - set(DOWNLOADS) - {name.split()[0] for name in CATALOGUE})
