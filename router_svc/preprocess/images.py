"""Turns a chat's images into tiles, and into the text that stands for them in the prompt."""

import asyncio
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import accumulate
from typing import TYPE_CHECKING

from common.kv.tiles import Tile
from common.model.families import TEXT_ONLY, WITH_IMAGES
from common.model.files import ModelFiles
from common.model.spec import Vision
from kvrelay import ContextLengthError, InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import store_pb2
from router_svc.preprocess.checks import require
from router_svc.preprocess.tilers import TILERS, ShapeError, TiledImage

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 50_000_000
MAX_TILE_BYTES = 128 << 20

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def tile_messages(tiles: Sequence[Tile]) -> list[store_pb2.Tile]:
    return [store_pb2.Tile(start=own.start, pixels=own.pixels, width=own.width) for own in tiles]


def why_no_images(files: ModelFiles) -> str:
    """For a model that is served without a vision encoder."""
    if (family := files.json("config.json").get("model_type")) in TEXT_ONLY | WITH_IMAGES:
        return f"only the text model of this {family} checkpoint is served"
    return "this model reads only text"


def _decode(data: bytes, number: int) -> "Image":
    """Decodes an image: upright, in RGB, with white behind whatever is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        size = f"{image.width:,} by {image.height:,}"
        rule = f"has image {number} of {size} pixels; the limit is {MAX_PIXELS:,} in all"
        require(image.width * image.height <= MAX_PIXELS, "messages", rule)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = image.point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")
    except UnidentifiedImageError:
        problem = "is not PNG, JPEG, WebP or GIF"
    except InvalidRequestError:
        raise
    except Exception as error:  # Pillow raises many kinds
        problem = f"is broken: {error}"
    raise InvalidRequestError(f"messages: image {number} {problem}", "messages")


class ImageReader:
    def __init__(self, files: ModelFiles, vision: Vision, context: int) -> None:
        import PIL.Image

        PIL.Image.MAX_IMAGE_PIXELS = None  # `_decode` checks this, with a clearer refusal
        config = files.image_processor()
        self._tiler = TILERS[vision.processor](config, vision)
        self._vision, self._context = vision, context
        self.needs_parts = self._tiler.needs_parts
        self.description = sorted(config.items()), version("pillow")
        # Images are decoded one at a time, since each may take hundreds of megabytes.
        self._thread = ThreadPoolExecutor(1, "images")

    async def expand(self, text: str, images: Sequence[pb.Image]) -> tuple[str, list[Tile]]:
        """The prompt with each placeholder written out, and the tiles in order."""
        placeholder, token = self._tiler.placeholder, self._tiler.token
        first, *after = text.split(placeholder)
        rule = f"has {len(images)} images, but the prompt has {len(after)} of {placeholder}"
        require(len(after) == len(images), "messages", f"{rule}, which text may not contain")
        rule = f"has images, so its text may not contain {token}"
        require(not any(token in piece for piece in (first, *after)), "messages", rule)
        pieces, tiles = [first], list[Tile]()
        for number, (image, following) in enumerate(zip(images, after, strict=True), 1):
            rule = "may have only auto, low or high as an image's detail"
            require(image.detail in ("", "auto", "low", "high"), "messages", rule)
            loop = asyncio.get_running_loop()
            tiled = await loop.run_in_executor(self._thread, self._read, image, number)
            pieces += [tiled.text, following]
            tiles += tiled.tiles
            self._check_size(tiles, number)
        return "".join(pieces), tiles

    def _check_size(self, tiles: Sequence[Tile], images: int) -> None:
        vision, tokens = self._vision, sum(tile.span.tokens for tile in tiles)
        if tokens <= (limit := min(self._context, MAX_TILE_BYTES // (3 * vision.token_side**2))):
            return
        made = f"{tokens:,} tokens"
        if vision.tile_size:
            made, limit = f"{len(tiles)} tiles of {vision.tokens} tokens", limit // vision.tokens
        raise ContextLengthError(
            f"the first {images} images make {made}, and the limit is {limit:,}; send fewer"
            + (", or set their detail to low" if self._tiler.has_low_detail else ""),
            "messages",
        )

    def _read(self, image: pb.Image, number: int) -> TiledImage:
        picture = _decode(image.data, number)
        try:
            return self._tiler.cut(picture, is_low=image.detail == "low")
        except ShapeError as error:
            size = f"{picture.width:,} by {picture.height:,}"
            problem = f"messages: image {number} is {size} pixels; {error}"
            raise InvalidRequestError(problem, "messages") from None

    def place(self, tiles: Sequence[Tile], tokens: Sequence[int]) -> tuple[Tile, ...]:
        """Gives each tile the position in the prompt at which its tokens start."""
        positions = [at for at, token in enumerate(tokens) if token == self._vision.image_token]
        *firsts, total = accumulate((tile.span.tokens for tile in tiles), initial=0)
        rule = "cannot have images: the model's tokenizer and config.json disagree on their token"
        require(len(positions) == total, "messages", rule)
        return tuple(
            tile._replace(span=tile.span._replace(start=positions[first]))
            for tile, first in zip(tiles, firsts, strict=True)
        )
