"""The HTTP interface of a `LabelingSession`. Each API call returns the session's whole state."""

import io
import os
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from ..data.images.batching import try_transform
from ..data.images.color import convert_to_srgb, flatten_alpha, select_background_color
from ..data.images.decoding import ImageInput, decode_image
from ..data.images.limits import PIXEL_BUDGET
from .server import SecurityMiddleware, create_app
from .session import BATCH_SIZE, RANDOM_COUNT, LabelingSession

THUMBNAIL_SIZE, ENLARGED_SIZE = 480, 1600
JPEG_QUALITY = 90

type State = dict[str, Any]
Text = Annotated[str, Body(embed=True)]
Flag = Annotated[bool, Body(embed=True)]


def create_labeling_app(session: LabelingSession) -> FastAPI:
    """Create the labeling page's application, which only that page on this machine can call."""
    app = create_app("label", "fewshot label")
    app.add_middleware(SecurityMiddleware, loopback_only=True, same_origin_only=True)

    @app.exception_handler(OSError)
    async def report_os_error(request: Request, error: OSError) -> Response:
        return JSONResponse({"detail": f"{error}; if another program has the file open, close it"}, 500)

    @app.get("/thumbnail")
    def get_thumbnail(name: str, enlarged: bool = False) -> Response:
        if name not in session.names:
            raise HTTPException(404, "not one of the images to label")
        size, path = ENLARGED_SIZE if enlarged else THUMBNAIL_SIZE, os.path.join(session.file.directory, name)
        result = try_transform(lambda source: encode_thumbnail(source, size), path)
        if isinstance(result, Exception):
            raise HTTPException(422, str(result))
        return Response(result, media_type="image/jpeg")

    @app.get("/api/state")
    def get_state() -> State:
        return session.get_state()

    @app.post("/api/labels")
    def record_labels(labels: Annotated[dict[str, str | None], Body()], overwrite: Flag = True) -> State:
        session.record_labels(labels, overwrite)
        return session.get_state()

    @app.post("/api/add-class")
    def add_class(name: Text) -> State:
        session.add_class(name)
        return session.get_state()

    @app.post("/api/rename-class")
    def rename_class(name: Text, new_name: Text) -> State:
        session.rename_class(name, new_name)
        return session.get_state()

    @app.post("/api/remove-class")
    def remove_class(name: Text) -> State:
        session.remove_class(name)
        return session.get_state()

    @app.post("/api/undo")
    def undo_edit() -> State:
        return {"reverted": session.undo_edit()} | session.get_state()

    @app.post("/api/next-batch")
    def suggest_batch(only_random: Flag = False) -> State:
        session.suggest_batch(BATCH_SIZE if only_random else RANDOM_COUNT)
        return session.get_state()

    @app.post("/api/assess")
    def update_assessment() -> State:
        session.update_predictions()
        session.update_assessment()
        return session.get_state()

    @app.post("/api/save")
    def save_classifier() -> State:
        return {"saved": str(session.save_classifier())} | session.get_state()

    return app


def encode_thumbnail(source: ImageInput, size: int) -> bytes:
    """Encode an image of any supported format as an upright sRGB JPEG, with sides of at most `size`."""
    with PIXEL_BUDGET:
        image = decode_image(source, min_side=size)
        image = convert_to_srgb(image) if image.mode == "CMYK" else image
        image = flatten_alpha(image, select_background_color(image))
        image.thumbnail((size, size))
    convert_to_srgb(image.convert("RGB")).save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()
