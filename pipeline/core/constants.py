"""Constants that several layers share. Importing them does not import PyTorch."""

SIGLIP_ENCODER = "hf-hub:timm/ViT-B-16-SigLIP2"
DINOV2_ENCODER = "vit_small_patch14_dinov2.lvd142m"
ANOMALY_ENCODER = "anomaly"  # DINOv2, with its patch features
ANOMALY_METHOD = "nearest-patch"
# An alias takes precedence over a directory of the same name.
ENCODER_ALIASES = {"photos": SIGLIP_ENCODER, "dinov2": DINOV2_ENCODER, ANOMALY_ENCODER: ANOMALY_ENCODER}
CUSTOM_MODULE_NAME = "your module"  # the encoder name of an nn.Module that the caller passes

# Pixels per side, for the built-in networks and for DINOv2, whose native 518 cost ten times as much.
DEFAULT_PHOTO_SIZE = 168
ENCODER_INPUT_SIZES = {
    SIGLIP_ENCODER: 224,
    DINOV2_ENCODER: DEFAULT_PHOTO_SIZE,
    ANOMALY_ENCODER: 448,
    "googlenet": 224,
}

NEAR_DUPLICATE_SOURCE = "near-duplicates"  # among the sources of groups in results and saved classifiers

CURVE_NAMES = ("loss", "val_accuracy")
type CurvePoint = dict[str, float]  # "episode", and any of CURVE_NAMES
