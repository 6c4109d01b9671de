"""The HTTP interface of a saved classifier."""

import asyncio
import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

import numpy as np
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from ..api.classifier import Classifier
from ..core.errors import InputError
from ..prediction.output import Prediction
from .server import SecurityMiddleware, create_app, describe_validation_errors

MAX_BODY_BYTES = 50_000_000
MAX_IMAGE_COUNT = 64
WORKER_COUNT = 2  # one image uses every core, and a second fills the gaps between its parallel operations
BINARY_SCHEMA = {"type": "string", "format": "binary"}
MULTIPART_SCHEMA = {"type": "object", "properties": {"images": {"type": "array", "items": BINARY_SCHEMA}}}
REQUEST_BODY_SCHEMA = {
    "required": True,
    "description": f"An image, or up to {MAX_IMAGE_COUNT} files; at most {MAX_BODY_BYTES:,} bytes in all.",
    "content": {"image/*": {"schema": BINARY_SCHEMA}, "multipart/form-data": {"schema": MULTIPART_SCHEMA}},
}


class Options(BaseModel):
    """The parameters of a request. A misspelled one is an error, since it would silently have no effect."""

    model_config = ConfigDict(extra="forbid")

    top_k: int = Field(1, ge=1, description="The number of rows for each image.")
    unknown: float | None = Field(
        None, ge=0, lt=1, description="The false-rejection rate of open-set rejection; 0 turns it off."
    )


class PredictionRow(BaseModel):
    """One class of one image."""

    query: int = Field(description="The index of the image in the request.")
    path: str = Field(description="The uploaded file's name, if it has one.")
    label: str = Field(description="Empty if the image is rejected or unreadable.")
    probability: float | None = Field(description="Null if the image is unreadable.")
    similarity: float | None = Field(description="To the nearest example of the class, if it has any.")
    error: str = Field(description="Why the image is unreadable, or else empty.")


class PredictionResponse(BaseModel):
    """`top_k` rows for each image, the most probable first. A rejected or unreadable image has one."""

    predictions: list[PredictionRow]


class ErrorResponse(BaseModel):
    """The cause of a 4xx status."""

    detail: str


class HealthResponse(BaseModel):
    """The server is ready."""

    status: str = "ok"
    labels: list[str]


class _InMemoryMultiPartParser(MultiPartParser):
    spool_max_size = MAX_BODY_BYTES  # by default, a file over 1 MB is written to disk


def create_prediction_app(
    classifier: Classifier, loopback_only: bool = True, allowed_origins: Sequence[str] = ()
) -> FastAPI:
    """Create the application of `fewshot serve`, and warm up the encoder.

    Args:
        classifier: Its embedding cache is disabled, since a server must not retain request data.
        loopback_only: See `SecurityMiddleware`.
        allowed_origins: The web sites whose scripts may read the responses.
    """
    app = create_app("predict", "fewshot serve", "Classifies images with a few-shot classifier.")
    if allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app.add_middleware(SecurityMiddleware, loopback_only=loopback_only, same_origin_only=False)
    # The event loop stays free for uploads and /health.
    executor, model = ThreadPoolExecutor(WORKER_COUNT), classifier.model
    model.set_embedding_cache(False)
    executor.submit(model.embed, np.zeros((1, *model.config.preparation.shape), np.uint8)).result()

    @app.get("/health")
    async def get_health() -> HealthResponse:
        """Report that the classifier is loaded, with its classes."""
        return HealthResponse(labels=list(map(str, classifier.labels)))

    @app.post(
        "/predict",
        response_model=PredictionResponse,
        responses={status: {"model": ErrorResponse} for status in (400, 413, 422)},
        openapi_extra={"requestBody": REQUEST_BODY_SCHEMA},
    )
    async def predict_images(request: Request, options: Annotated[Options, Query()]) -> Response:
        """Classify images. The status is 422 if none of them is readable."""
        paths, images, fields = await _read_images(request)
        try:
            options = Options.model_validate(options.model_dump() | fields)
        except ValidationError as error:
            raise InputError(describe_validation_errors(error.errors())) from None
        predict = partial(classifier.predict, images, options.top_k, options.unknown, errors="return")
        predictions = await asyncio.wrap_future(executor.submit(predict))
        content = PredictionResponse(predictions=list(_iter_rows(paths, predictions))).model_dump()
        if not all(prediction.error for prediction in predictions):
            return JSONResponse(content)
        causes = (f"{path or each.path}: {each.error}" for path, each in zip(paths, predictions, strict=True))
        return JSONResponse({"detail": "; ".join(causes)} | content, 422)

    return app


async def _read_images(request: Request) -> tuple[list[str], list[bytes], dict[str, str]]:
    """Return the images' file names, their contents, and a form's text fields."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [""], [b"".join([chunk async for chunk in _stream_body(request)])], {}
    parser = _InMemoryMultiPartParser(request.headers, _stream_body(request), max_files=MAX_IMAGE_COUNT)
    try:
        items = (await parser.parse()).multi_items()
    except MultiPartException as error:
        raise InputError(error.message) from None
    if not (files := [value for _, value in items if not isinstance(value, str)]):
        raise InputError("the form has no file; send each image as a part with a filename")
    fields = {name: value for name, value in items if isinstance(value, str)}
    return [file.filename or "" for file in files], [await file.read() for file in files], fields


async def _stream_body(request: Request) -> AsyncGenerator[bytes]:
    """Stop at `MAX_BODY_BYTES`. Unlike FastAPI's `max_body_size`, this names the limit, in JSON."""
    declared_size, size = int(request.headers.get("content-length", 0)), 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if max(size, declared_size) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the request exceeds the limit of {MAX_BODY_BYTES:,} bytes")
            yield chunk
    except ClientDisconnect:
        raise InputError("the upload was interrupted") from None


def _iter_rows(paths: list[str], predictions: list[Prediction]) -> Iterator[PredictionRow]:
    for query, (path, prediction) in enumerate(zip(paths, predictions, strict=True)):
        create_row = partial(PredictionRow, query=query, path=path, error=prediction.error)
        if prediction.error:
            yield create_row(label="", probability=None, similarity=None)
        for (label, probability), similarity in zip(prediction.top, prediction.similarities, strict=True):
            yield create_row(
                label=str(label),
                probability=probability,
                similarity=None if math.isnan(similarity) else similarity,
            )
