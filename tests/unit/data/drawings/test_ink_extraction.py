"""Ink extraction recovers the clean drawing from any style, and rejects blank pages."""

import numpy as np
import pytest
from helpers import create_photo
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from benchmarks.drawing_styles import STYLES, render_flat, render_pencil, render_phone_photo
from pipeline.core.errors import InputError
from pipeline.data.drawings.ink import extract_ink
from pipeline.data.images.batching import transform_in_batches
from pipeline.data.images.transform import ImageTransform

INK_TRANSFORM = ImageTransform(kind="drawings", size=32, fit="ink")
STRETCH_TRANSFORM = ImageTransform(kind="drawings", size=32, fit="stretch")
BLANK_PAGE = Image.new("L", (105, 105), 255)


def draw_letter(width=4):
    image = BLANK_PAGE.copy()
    ImageDraw.Draw(image).line([(25, 85), (45, 20), (80, 80), (30, 60)], fill=0, width=width)
    return image


def draw_disk():
    image = BLANK_PAGE.copy()
    ImageDraw.Draw(image).ellipse((8, 8, 96, 96), fill=0)  # over half of the page
    return image


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@pytest.mark.parametrize("style", STYLES)
def test_transform_matches_clean_drawing_in_every_style(style):
    transform = INK_TRANSFORM if "desk" in style else STRETCH_TRANSFORM  # the desk widens the frame
    expected = transform(draw_letter(8 if "thick" in style else 4))
    pixels = transform(STYLES[style](draw_letter(), np.random.default_rng(0)))
    assert compute_correlation(pixels, expected) > 0.9 and pixels.max() > 170 and np.median(pixels) == 0


@pytest.mark.parametrize(
    "drawing", [draw_letter(1), draw_letter(20), draw_disk()], ids=["thin", "thick", "filled"]
)
@pytest.mark.parametrize(("paper", "ink"), [(235, 0), (170, 40), (255, 150), (0, 255), (60, 200)])
def test_transform_is_invariant_to_uniform_ink_and_background_levels(drawing, paper, ink):
    assert (INK_TRANSFORM(render_flat(drawing, None, paper, ink)) == INK_TRANSFORM(drawing)).all()


def test_extract_ink_only_inverts_black_on_white():
    framed = draw_letter()
    ImageDraw.Draw(framed).rectangle((0, 0, 104, 104), outline=0, width=3)
    resized = [draw_letter().resize((side, side), Image.Resampling.LANCZOS) for side in (28, 64, 400)]
    for image in (
        draw_letter(),
        draw_disk(),
        framed,
        draw_letter().filter(ImageFilter.GaussianBlur(1)),
        *resized,
    ):
        assert (extract_ink(image) == np.asarray(ImageChops.invert(image))).all()


def test_extract_ink_only_inverts_mottled_ink_on_white():
    image = BLANK_PAGE.copy()
    shading = Image.linear_gradient("L").resize((20, 20)).point(lambda level: level // 2)
    for left, top in np.ndindex(2, 2):
        image.paste(shading, (30 + 20 * left, 30 + 20 * top))
    assert (extract_ink(image) == np.asarray(ImageChops.invert(image))).all()


def test_transform_detects_polarity_of_dense_light_strokes():
    grid = BLANK_PAGE.copy()
    for offset in range(20, 90, 13):
        ImageDraw.Draw(grid).line(
            [(20, offset), (85, offset), (85, 20), (offset, 20), (offset, 85)], fill=0, width=6
        )
    assert (INK_TRANSFORM(render_flat(grid, None, 130, 250)) == INK_TRANSFORM(grid)).all()


def test_transform_removes_shadow_on_white_background():
    shadow = np.interp(np.arange(105), (60, 104), (1, 0.4))
    pixels = STRETCH_TRANSFORM(Image.fromarray((draw_letter() * shadow).astype(np.uint8)))
    assert compute_correlation(pixels, STRETCH_TRANSFORM(draw_letter())) > 0.98


def test_transform_extracts_ink_from_large_photograph():
    page = render_phone_photo(draw_letter(), np.random.default_rng(0), side=1400)
    assert compute_correlation(INK_TRANSFORM(page), INK_TRANSFORM(draw_letter())) > 0.95


def test_transform_in_batches_reports_blank_pages_and_accepts_photographs():
    rng = np.random.default_rng(0)
    blanks = [BLANK_PAGE, Image.new("1", (9, 9)), Image.new("RGBA", (50, 1)), Image.new("RGB", (1, 1), "tan")]
    images = {
        f"blank {index}": blank for index, blank in enumerate([*blanks, render_phone_photo(BLANK_PAGE, rng)])
    }
    scenes = (Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)) for _ in range(3))
    expected = {f"scene {index}": scene.resize((90, 90)) for index, scene in enumerate(scenes)}
    expected |= {"scene 3": create_photo(1, 0), "drawing": draw_letter()}
    accepted_keys = []
    with pytest.raises(InputError) as error:
        for keys, _ in transform_in_batches((images | expected).items(), INK_TRANSFORM):
            accepted_keys += keys
    assert accepted_keys == list(expected)
    assert all(f"blank {index}: is blank" in str(error.value) for index in range(5))


def test_extract_ink_stretches_low_contrast_photograph():
    texture = np.random.default_rng(0).integers(100, 160, size=(12, 12), dtype=np.uint8)
    assert extract_ink(Image.fromarray(texture).resize((120, 120))).max() == 255


def test_transform_detects_polarity_of_dense_drawing_on_desk():
    page = BLANK_PAGE.copy()
    for radius in (15, 30, 45):
        ImageDraw.Draw(page).circle((52, 52), radius, outline=0, width=4)
    for seed in range(3):
        pixels = INK_TRANSFORM(render_phone_photo(page, np.random.default_rng(seed), desk=True))
        assert compute_correlation(pixels, INK_TRANSFORM(page)) > 0.6


def draw_on_gray(draw_content):
    image = Image.new("RGB", (128, 128), (200, 200, 200))
    draw_content(ImageDraw.Draw(image))
    return image


def test_extract_ink_rejects_faint_full_width_lines_as_blank():
    page = draw_on_gray(lambda draw: [draw.line((0, y, 128, y), (150,) * 3, 3) for y in (25, 64, 103)])
    with pytest.raises(ValueError, match=r"is blank.*the model `photos`"):
        extract_ink(page)


def test_extract_ink_keeps_horizontal_strokes_in_two_colors():
    pens = zip((35, 64, 93), ("red", "blue", "red"), strict=True)
    ink = extract_ink(draw_on_gray(lambda draw: [draw.line((20, y, 108, y), pen, 5) for y, pen in pens]))
    assert ink[[35, 64, 93], 64].min() > 127 and not ink[50].any()


@pytest.mark.parametrize("paper", [(255, 255, 255), (240, 236, 225)])
@pytest.mark.parametrize("second_color", [(250, 160, 40), (220, 40, 40), (30, 160, 60)])
def test_transform_keeps_lighter_second_ink_color(paper, second_color):
    page, strokes = Image.new("RGB", BLANK_PAGE.size, paper), ImageChops.invert(draw_letter())
    page.paste(second_color, mask=strokes)
    page.paste("black", (0, 0, 50, 105), strokes.crop((0, 0, 50, 105)))
    assert compute_correlation(STRETCH_TRANSFORM(page), STRETCH_TRANSFORM(draw_letter())) > 0.97


@pytest.mark.parametrize(("side", "angle"), [(300, 0), (400, 6), (700, 0)])
def test_transform_crops_to_sheet_on_desk_and_rejects_blank_sheet(side, angle):
    def paste_on_desk(page):
        desk = Image.new("L", (side, side), 40)
        sheet = page.resize((210, 210)).point(lambda level: 20 + 0.85 * level)
        desk.paste(sheet, (side // 2 - 110, side // 2 - 100))
        return desk.rotate(angle, Image.Resampling.BILINEAR, fillcolor=40)

    pixels = INK_TRANSFORM(paste_on_desk(draw_letter()))
    assert compute_correlation(pixels, INK_TRANSFORM(draw_letter().rotate(angle, fillcolor=255))) > 0.9
    with pytest.raises(ValueError, match="is blank"):
        extract_ink(paste_on_desk(BLANK_PAGE))


def test_transform_does_not_crop_to_chalk_rectangle():
    box = BLANK_PAGE.copy()
    ImageDraw.Draw(box).rectangle((20, 20, 85, 85), outline=0, width=5)
    assert (INK_TRANSFORM(render_flat(box, None, 50, 230)) == INK_TRANSFORM(box)).all()


def test_extract_ink_rejects_speck_as_blank():
    page = Image.new("L", (400, 400), 220)
    page.paste(30, (100, 100, 104, 104))
    with pytest.raises(ValueError, match="is blank"):
        extract_ink(page)


@pytest.mark.parametrize("paper", [225, (240, 236, 225)])
def test_transform_keeps_stroke_along_border(paper):
    cropped = Image.new("L", (80, 100), 255)
    ImageDraw.Draw(cropped).line([(0, 3), (79, 3), (40, 3), (40, 99), (0, 60)], fill=0, width=8)
    pixels = STRETCH_TRANSFORM(render_flat(cropped, None, paper, 40))
    assert compute_correlation(pixels, STRETCH_TRANSFORM(cropped)) > 0.98


def draw_dots():
    image = BLANK_PAGE.copy()
    for offset in (30, 70):
        ImageDraw.Draw(image).circle((offset, offset), 9, fill=0)
        image.putpixel((offset + 2, offset), 255)  # a gap in the fill
    return image


def draw_bars():
    image = Image.new("L", (105, 105), 255)
    for y in (25, 52, 80):
        ImageDraw.Draw(image).line((0, y, 104, y), 0, 5)
    return image


@pytest.mark.parametrize(
    "drawing", [draw_dots(), draw_bars(), draw_letter(16)], ids=["dots", "bars", "marker"]
)
@pytest.mark.parametrize("style", ["off-white paper (235)", "phone: pen", "phone: two pens"])
def test_transform_keeps_dots_bars_and_broad_strokes(drawing, style):
    for seed in range(3):
        pixels = STRETCH_TRANSFORM(STYLES[style](drawing, np.random.default_rng(seed)))
        assert compute_correlation(pixels, STRETCH_TRANSFORM(drawing)) > 0.85


def test_transform_keeps_filled_shape_that_covers_most_of_page():
    circle = BLANK_PAGE.copy()
    ImageDraw.Draw(circle).ellipse((0, 0, 104, 104), fill=0)
    assert (extract_ink(circle) == np.asarray(ImageChops.invert(circle))).all()
    square = BLANK_PAGE.copy()
    square.paste(0, (6, 6, 99, 99))
    grainy = render_pencil(square, np.random.default_rng(0), paper=235, ink=20, pressure=1)
    assert compute_correlation(STRETCH_TRANSFORM(grainy), STRETCH_TRANSFORM(square)) > 0.95


def test_transform_crops_to_small_character_if_close_up_is_set():
    page = Image.new("L", (1000, 1200), 255)
    page.paste(draw_letter(), (150, 200))
    assert (
        compute_correlation(INK_TRANSFORM(render_flat(page, None, 230, 30)), INK_TRANSFORM(draw_letter()))
        > 0.8
    )
    page.paste(0, (900, 1100, 904, 1104))  # a speck
    assert compute_correlation(INK_TRANSFORM(page), INK_TRANSFORM(draw_letter())) > 0.8
    format_2_transform = INK_TRANSFORM.model_copy(update={"close_up": False})
    assert compute_correlation(format_2_transform(page), INK_TRANSFORM(draw_letter())) < 0.5
    assert (format_2_transform(draw_letter()) == INK_TRANSFORM(draw_letter())).all()


def test_transform_crops_to_small_character_before_downscaling():
    page = Image.new("L", (3000, 4000), 230)
    page.paste(
        Image.eval(draw_letter().resize((210, 210)), lambda level: 30 + level * 200 // 255), (1500, 900)
    )
    assert compute_correlation(INK_TRANSFORM(page), INK_TRANSFORM(draw_letter())) > 0.8


def test_extract_ink_removes_grid_and_keeps_strokes_along_it():
    paper = np.full((315, 315), 240, np.uint8)
    paper[10::30] = paper[11::30] = paper[:, 10::30] = paper[:, 11::30] = 170
    with pytest.raises(ValueError, match="blank"):
        extract_ink(Image.fromarray(paper))
    strokes = np.zeros_like(paper, bool)
    strokes[70:250, 97:105] = strokes[247:255, 97:230] = True
    pixels = extract_ink(Image.fromarray(np.where(strokes, np.uint8(90), paper)))
    assert compute_correlation(pixels, strokes) > 0.95


def test_transform_removes_margin_line_darker_than_ink():
    drawing = draw_letter().resize((420, 420))
    page = Image.new("RGB", drawing.size, (245, 245, 240))
    for y in range(7, 420, 60):
        page.paste((150, 180, 220), (0, y, 420, y + 2))
    page.paste((220, 60, 70), (40, 0, 43, 420))
    page.paste((150, 150, 150), mask=ImageChops.invert(drawing))
    assert compute_correlation(INK_TRANSFORM(page), INK_TRANSFORM(drawing)) > 0.95


@pytest.mark.parametrize("paper", ["ruled", "squared", "dotted"])
def test_transform_rejects_shadowed_ruling_as_blank(paper):
    for seed in (0, 1, 2, 10, 11, 21):
        with pytest.raises(ValueError, match="is blank"):
            INK_TRANSFORM(render_phone_photo(BLANK_PAGE, np.random.default_rng(seed), **{paper: True}))


def test_extract_ink_removes_dot_grid_and_keeps_character_dot():
    character = draw_letter().resize((420, 420))
    ImageDraw.Draw(character).circle((330, 120), 10, fill=0)
    page = character.copy()
    for x in range(15, 420, 30):
        for y in (15, 45, 375, 405):
            page.paste(0, (x, y, x + 5, y + 5))
    pixels = extract_ink(Image.eval(page, lambda level: 30 + level * 0.8))
    assert compute_correlation(pixels, extract_ink(character)) > 0.99


@pytest.mark.parametrize("directions", ["horizontal", "both"])
def test_extract_ink_removes_few_tilted_lines(directions):
    page = Image.new("L", (240, 240), 235)
    for offset in (40, 120, 200):
        ImageDraw.Draw(page).line((0, offset, 239, offset + 12), 175, 3)
        if directions == "both":
            ImageDraw.Draw(page).line((offset + 12, 0, offset, 239), 175, 3)
    with pytest.raises(ValueError, match="is blank"):
        extract_ink(page)
    character = draw_letter().resize(page.size)
    page.paste(125, mask=ImageChops.invert(character))
    assert compute_correlation(STRETCH_TRANSFORM(page), STRETCH_TRANSFORM(character)) > 0.97


def test_extract_ink_rejects_fingertips_at_border_as_blank():
    page = draw_on_gray(lambda draw: [draw.circle((x, 64), 9, (90, 60, 50)) for x in (0, 127)])
    with pytest.raises(ValueError, match="is blank"):
        extract_ink(page)


def test_extract_ink_segments_thumbnail():
    small = np.asarray(draw_letter(8).resize((32, 32), Image.Resampling.LANCZOS)) / 255
    assert compute_correlation(extract_ink(Image.fromarray(np.uint8(20 + 190 * small))), 1 - small) > 0.9


def test_transform_keeps_shape_filled_in_pencil():
    pixels = STRETCH_TRANSFORM(render_pencil(draw_disk(), np.random.default_rng(0)))
    assert compute_correlation(pixels, STRETCH_TRANSFORM(draw_disk())) > 0.95


def test_transform_keeps_tightly_cropped_strokes_under_shadow():
    cropped = draw_letter().crop(ImageChops.invert(draw_letter()).getbbox()).resize(BLANK_PAGE.size)
    for seed in range(2, 6):
        pixels = STRETCH_TRANSFORM(render_phone_photo(cropped, np.random.default_rng(seed)))
        assert compute_correlation(pixels, STRETCH_TRANSFORM(cropped)) > 0.95
