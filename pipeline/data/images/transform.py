"""The deterministic transform from an image to a model's input, shared by training and prediction."""

import numpy as np
from PIL import Image
from pydantic import Field

from ...core.config import ConfigSection
from ..config import FitMode, ImageKind, ImageSize
from ..drawings.image_ops import compute_centered_square, find_small_character
from ..drawings.ink import extract_ink
from .color import convert_to_srgb, flatten_alpha, select_background_color
from .decoding import ImageInput, decode_image
from .limits import PIXEL_BUDGET, SMALL_IMAGE_PIXELS, Box, iterate_strips

CENTER_CROP_FRACTION = 0.875  # 224 of 256, as for ImageNet
MAX_ASPECT_RATIO = 4  # before a center crop; bounds the memory of resizing a very narrow image
JPEG_DRAFT_FACTOR = 4  # a JPEG is decoded at no less than this multiple of the output size


class ImageTransform(ConfigSection):
    """Decode, crop and resize an image. The fields are stored with data splits and with models.

    Attributes:
        kind: "drawings" yields one channel of extracted ink, and "photos" yields RGB.
        size: The side of the output, in pixels.
        fit: "ink" crops a square around the ink, "centre" takes a center crop, and "stretch" only resizes.
        antialias: If False, resize with nearest-neighbor sampling.
        close_up: Also crop to a small character on a large white page. Off in model formats 1 and 2.
        convert_to_srgb: Apply a photograph's ICC profile. Off in formats 1 to 3.
        contrast_background: Composite a white, transparent photograph over black. Off in formats 1 to 3.
    """

    kind: ImageKind
    size: ImageSize
    fit: FitMode
    antialias: bool = True
    # Serialized only when False, so that identical preprocessed data has one hash in every release.
    close_up: bool = Field(default=True, exclude_if=bool)
    convert_to_srgb: bool = Field(default=True, exclude_if=bool)
    contrast_background: bool = Field(default=True, exclude_if=bool)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the output: (size, size, channels)."""
        return self.size, self.size, 1 if self.kind == "drawings" else 3

    def __call__(self, source: ImageInput) -> np.ndarray:
        """Transform one image.

        Args:
            source: A path, a file's bytes, a PIL image, or a function that returns a PIL image.

        Returns:
            uint8 [size, size, channels]. In drawings, the background is 0 and the ink is 255.

        Raises:
            ValueError: If the image is unsupported, corrupt, too large, or a blank drawing.
            OSError: If the file is unreadable or truncated.
        """
        if self.fit == "centre":
            return self.extract_ten_crops(source)[0]
        load_image = self._load_cropped_ink if self.fit == "ink" else self._load_image
        with PIXEL_BUDGET:
            return self._resize_to_array(load_image(source), self.size, self.size)

    def extract_ten_crops(self, source: ImageInput) -> np.ndarray:
        """Return the center and four corner crops, then their mirror images: [10, size, size, channels]."""
        with PIXEL_BUDGET:
            pixels, size = self._resize_shorter_side(self._load_image(source)), self.size
        max_top, max_left = pixels.shape[0] - size, pixels.shape[1] - size
        origins = [(max_top // 2, max_left // 2), (0, 0), (0, max_left), (max_top, 0), (max_top, max_left)]
        crops = np.stack([pixels[top : top + size, left : left + size] for top, left in origins])
        return np.concatenate([crops, crops[:, :, ::-1]])

    def _load_image(self, source: ImageInput) -> Image.Image:
        if self.kind == "drawings":
            return _wrap_as_image(extract_ink(decode_image(source)))
        image = decode_image(source, min_side=JPEG_DRAFT_FACTOR * self.size)
        if self.convert_to_srgb and image.mode == "CMYK":  # other modes are converted after resizing
            image = convert_to_srgb(image)
        return flatten_alpha(image, select_background_color(image) if self.contrast_background else "white")

    def _load_cropped_ink(self, source: ImageInput) -> Image.Image:
        ink = extract_ink(decode_image(source))
        if self.close_up and (character_box := find_small_character(ink)):
            left, top, right, bottom = character_box
            ink = ink[top:bottom, left:right]
        square = compute_centered_square(ink)
        return self._crop_square(_wrap_as_image(ink), square) if square else _wrap_as_image(ink)

    def _crop_square(self, image: Image.Image, square: Box) -> Image.Image:
        """Crop with zero padding. To bound memory, resize a large square horizontally, strip by strip.

        Pillow also resizes horizontally first, so the final pixels are identical.
        """
        left, top, right, _ = square
        side = right - left
        if side * side <= SMALL_IMAGE_PIXELS:
            return image.crop(square)
        narrowed = Image.new("L", (self.size, side))
        for _, start, _, end in iterate_strips(side, side):
            if top + end > 0 and top + start < image.height:
                strip = image.crop((left, top + start, right, top + end))
                narrowed.paste(strip.resize((self.size, end - start), self._get_resampling()), (0, start))
        return narrowed

    def _resize_shorter_side(self, image: Image.Image) -> np.ndarray:
        trim_x, trim_y = (max(0, side - MAX_ASPECT_RATIO * min(image.size)) // 2 for side in image.size)
        if trim_x or trim_y:
            image = image.crop((trim_x, trim_y, image.width - trim_x, image.height - trim_y))
        scale = self.size / CENTER_CROP_FRACTION / min(image.size)
        return self._resize_to_array(image, round(image.width * scale), round(image.height * scale))

    def _get_resampling(self) -> Image.Resampling:
        if not self.antialias:
            return Image.Resampling.NEAREST
        return Image.Resampling.BILINEAR if self.kind == "drawings" else Image.Resampling.BICUBIC

    def _resize_to_array(self, image: Image.Image, width: int, height: int) -> np.ndarray:
        image = image.resize((width, height), self._get_resampling())
        if self.kind == "photos" and image.mode == "L":
            image = image.convert("RGB")
        if self.kind == "photos" and self.convert_to_srgb:
            image = convert_to_srgb(image)
        return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1)


def apply_dihedral_transform(pixels: np.ndarray, view: int) -> np.ndarray:
    """Apply one of the eight symmetries of the square to a batch.

    Args:
        pixels: [N, size, size, channels].
        view: 0 to 7. The images are rotated by `view % 4` times 90 degrees, then mirrored if `view >= 4`.
    """
    rotated = np.rot90(pixels, view % 4, axes=(1, 2))
    return np.ascontiguousarray(rotated[:, :, ::-1] if view >= 4 else rotated)


def _wrap_as_image(ink: np.ndarray) -> Image.Image:
    return Image.frombuffer("L", (ink.shape[1], ink.shape[0]), np.ascontiguousarray(ink))
