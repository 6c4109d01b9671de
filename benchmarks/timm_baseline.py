"""Embed photographs with a plain timm DataLoader loop, and print the loop's seconds.

This script imports nothing from the project, so that its start-up time is timm's alone.
"""

import argparse
import time

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class ImageFiles(Dataset):
    """Decodes, resizes and normalizes image files."""

    def __init__(self, paths: list[str], size: tuple[int, int]) -> None:
        resize = transforms.Resize(size, transforms.InterpolationMode.BICUBIC)
        self.paths = paths
        self.transform = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def parse_arguments() -> argparse.Namespace:
    """Parse `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("paths", nargs="+", help="image files, or @FILE with one path per line")
    parser.add_argument("--architecture", default="vit_base_patch16_siglip_224", help="timm's model name")
    parser.add_argument("--weights", help="a safetensors file (default: random weights)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=0, help="the number of DataLoader processes")
    parser.add_argument(
        "--warmup", type=int, default=0, help="the number of leading images that are not timed"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    network = timm.create_model(arguments.architecture, num_classes=0).eval()
    if arguments.weights:
        network.load_state_dict(load_file(arguments.weights))
    network.to(device := torch.device(arguments.device))

    @torch.inference_mode()
    @torch.autocast(device.type, torch.bfloat16, enabled=arguments.precision == "bfloat16")
    def embed_files(paths: list[str]) -> list[Tensor]:
        loader = DataLoader(
            ImageFiles(paths, timm.data.resolve_model_data_config(network)["input_size"][1:]),
            arguments.batch_size,
            num_workers=arguments.workers,
            pin_memory=device.type == "cuda",
            # With another start method, each worker would import timm inside the timed loop.
            multiprocessing_context="fork" if arguments.workers else None,
        )
        return [network(images.to(device, non_blocking=True)).cpu() for images in loader]

    embed_files(arguments.paths[: arguments.warmup])
    start = time.perf_counter()
    embed_files(arguments.paths[arguments.warmup :])
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
