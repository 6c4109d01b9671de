"""Rendering clean drawings with realistic paper, ink and lighting. A style returns an encoded image file."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter
from scipy import ndimage

type Color = int | tuple[int, int, int]
type Style = Callable[[Image.Image, Generator], bytes]


def _encode_image(image: Image.Image, format_name: str = "PNG", **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def _compute_coverage(drawing: Image.Image) -> np.ndarray:
    """Return the ink coverage, [height, width, 1], from 0 (paper) to 1 (ink)."""
    return 1 - np.asarray(drawing.convert("L"), np.float32)[..., None] / 255


def _blend_colors(coverage: np.ndarray, paper: Color, ink: Color) -> np.ndarray:
    return np.multiply(paper, 1 - coverage) + np.multiply(ink, coverage)


def _convert_to_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8).squeeze())


def _sample_illumination(side: int, rng: Generator) -> np.ndarray:
    """Return a gain map, [side, side, 1], with a linear gradient, vignetting and a soft shadow."""
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    gradient, edge = (x * np.cos(angle) + y * np.sin(angle) for angle in rng.uniform(0, 2 * np.pi, 2))
    shadow = 0.5 + np.tanh((edge - rng.uniform(0, 0.6)) / rng.uniform(0.03, 0.3)) / 2
    return ((0.85 + 0.13 * gradient) * (1 - 0.1 * (x * x + y * y)) * (1 - 0.35 * shadow))[..., None]


def render_flat(drawing: Image.Image, rng: Generator, paper: Color, ink: Color) -> bytes:
    """Render with uniform colors and no noise."""
    return _encode_image(_convert_to_image(_blend_colors(_compute_coverage(drawing), paper, ink)))


def render_pencil(
    drawing: Image.Image,
    rng: Generator,
    paper: Color = 245,
    ink: Color = 140,
    grain: int = 5,
    pressure: float = 0.5,
) -> bytes:
    """Render with a stroke opacity between `pressure` and 1, and Gaussian noise with sigma `grain`."""
    coverage = _compute_coverage(drawing)
    coverage *= rng.uniform(pressure, 1, coverage.shape)
    return _encode_image(
        _convert_to_image(_blend_colors(coverage, paper, ink) + rng.normal(0, grain, coverage.shape))
    )


def render_transparent(drawing: Image.Image, rng: Generator, ink: str) -> bytes:
    """Render on a transparent background."""
    image = Image.new("RGBA", drawing.size, ink)
    image.putalpha(_convert_to_image(255 * _compute_coverage(drawing)))
    return _encode_image(image)


def render_phone_photo(
    drawing: Image.Image,
    rng: Generator,
    paper: Color = (240, 232, 215),
    ink: Color = (40, 45, 90),
    side: int = 315,
    ruled: bool = False,
    squared: bool = False,
    dotted: bool = False,
    desk: bool = False,
    second_ink: Color | None = None,
) -> bytes:
    """Simulate a phone's JPEG of a page, `side` pixels wide, with uneven lighting and sensor noise."""
    coverage = _compute_coverage(drawing.convert("L").resize((side, side), Image.Resampling.BICUBIC))
    page = _blend_colors(coverage * rng.uniform(0.75, 1, coverage.shape), paper, ink)
    if second_ink:
        page[:, side // 2 :] = _blend_colors(coverage, paper, second_ink)[:, side // 2 :]
    if ruled:
        page[(np.arange(side) + rng.integers(side)) % (side // 6) < side // 100] *= (0.8, 0.86, 0.95)
    if squared or dotted:
        is_grid_line = (np.arange(side) + rng.integers(side)) % (side // 10) < side // 150
        page[is_grid_line[:, None] | is_grid_line] *= 0.7 if squared else 1
        page[is_grid_line[:, None] & is_grid_line] *= 0.3 if dotted else 1
    if desk:
        sheet = Image.new("L", (side, side), 0)
        page = np.pad(page, ((side // 8,) * 2, (side // 8,) * 2, (0, 0)), "edge")
        sheet = sheet.resize(page.shape[:2])
        sheet.paste(255, (side // 12, side // 12, len(page) - side // 12, len(page) - side // 12))
        desk_mask = _compute_coverage(sheet.rotate(rng.uniform(-5, 5), Image.Resampling.BILINEAR))
        wood = ndimage.gaussian_filter(rng.normal(0, 70, desk_mask.shape), (1, 12, 0)) + np.array(
            [110, 75, 45]
        )
        page = page * (1 - desk_mask) + wood * desk_mask
    exposed = page * _sample_illumination(len(page), rng) + rng.normal(0, 6, (*page.shape[:2], 1))
    return _encode_image(_convert_to_image(exposed), "JPEG", quality=70)


def render_thumbnail(drawing: Image.Image, rng: Generator) -> bytes:
    """Render at 32 pixels, on gray paper."""
    return render_flat(drawing.convert("L").resize((32, 32), Image.Resampling.LANCZOS), rng, 200, 40)


def render_thick_strokes(drawing: Image.Image, rng: Generator, style: Style) -> bytes:
    """Dilate the strokes, and then apply `style`."""
    return style(drawing.convert("L").filter(ImageFilter.MinFilter(5)), rng)


render_clean = partial(render_flat, paper=255, ink=0)
STYLES: dict[str, Style] = {
    "clean": render_clean,
    "off-white paper (235)": partial(render_flat, paper=235, ink=0),
    "gray paper (170), ink 40": partial(render_flat, paper=170, ink=40),
    "white on black": partial(render_flat, paper=0, ink=255),
    "red on white": partial(render_flat, paper=255, ink=(255, 0, 0)),
    "gray ink (74) on white": partial(render_flat, paper=255, ink=74),
    "gray ink (95) on white": partial(render_flat, paper=255, ink=95),
    "yellow on white": partial(render_flat, paper=255, ink=(255, 230, 0)),
    "red on green, equally bright": partial(render_flat, paper=(40, 140, 60), ink=(230, 45, 45)),
    "black on transparent": partial(render_transparent, ink="black"),
    "white on transparent": partial(render_transparent, ink="white"),
    "pencil": render_pencil,
    "dark pencil on pure white": partial(render_pencil, paper=255, ink=80, grain=0),
    "faint pencil, coarse grain": partial(render_pencil, paper=225, ink=150, grain=10),
    "phone: pen": render_phone_photo,
    "phone: pencil": partial(render_phone_photo, ink=(140, 140, 140)),
    "phone: blue on yellow": partial(render_phone_photo, paper=(250, 230, 110), ink=(30, 60, 190)),
    "phone: ruled paper": partial(render_phone_photo, ruled=True),
    "phone: squared paper": partial(render_phone_photo, squared=True),
    "phone: dotted paper": partial(render_phone_photo, dotted=True),
    "phone: sheet on a desk": partial(render_phone_photo, desk=True),
    "phone: chalk on a board": partial(render_phone_photo, paper=(45, 75, 60), ink=(235, 235, 225)),
    "phone: two pens": partial(render_phone_photo, second_ink=(200, 40, 40)),
    "32 pixels, on gray": render_thumbnail,
    "thick strokes, clean": partial(render_thick_strokes, style=render_clean),
    "thick strokes, phone": partial(render_thick_strokes, style=render_phone_photo),
}
