"""Reads an image part of a message. Text is never taken for a path, and no URL is fetched."""

import base64
import io
import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes


def _from_url(url: str) -> bytes:
    header, comma, data = url.partition(",")
    if not (comma and header[:5].lower() == "data:"):
        raise ValueError("an image's URL must be a data: URL; kvrelay fetches nothing")
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(data)
    try:
        return base64.b64decode(unquote_to_bytes(data) + b"==")
    except ValueError:
        raise ValueError("an image's data: URL is not valid base64") from None


def image_bytes(source: Any) -> bytes:
    """From a data URL, a file's bytes, a pathlib.Path or a PIL image."""
    if isinstance(source, str):
        return _from_url(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, os.PathLike):
        try:
            return Path(source).read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read the image {source}: {error.strerror}") from None
    if not hasattr(source, "getexif"):
        raise ValueError("an image must be a data: URL, bytes, a pathlib.Path or a PIL image")
    image = (
        source if source.mode in ("1", "L", "LA", "I;16", "P", "RGB") else source.convert("RGBA")
    )
    image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=source.getexif())
    return file.getvalue()
