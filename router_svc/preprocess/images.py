"""Turns a chat's images into tiles, and into the text that stands for them in the prompt."""

import asyncio
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from common.kv.tiles import Tile
from common.machine.errors import StartupError
from common.model.files import ModelFiles
from common.model.spec import Vision
from kvrelay import ContextLengthError, InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import store_pb2
from router_svc.preprocess.checks import require

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 50_000_000
MAX_TILE_BYTES = 128 << 20

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PLACEHOLDER, _FENCE = "<image>", "<fake_token_around_image>"


@dataclass(frozen=True)
class _TiledImage:
    text: str  # what stands for the image in the prompt
    tiles: list[Tile]  # their `start` is not known until the prompt is tokenized


def tile_messages(tiles: Sequence[Tile]) -> list[store_pb2.Tile]:
    return [store_pb2.Tile(start=tile.start, pixels=tile.pixels) for tile in tiles]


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
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            Idefics3ImageProcessorPil,
        )

        PIL.Image.MAX_IMAGE_PIXELS = None  # `_decode` checks this, with a clearer refusal
        config = files.image_processor()
        self._processor: Any = Idefics3ImageProcessorPil.from_dict(dict(config))
        if self._processor.max_image_size["longest_edge"] != vision.tile_size:
            raise StartupError(
                "the model's preprocessor_config.json and config.json disagree on tiles"
            )
        self._vision, self._context = vision, context
        self.description = sorted(config.items()), version("pillow")
        # Images are decoded one at a time, since each may take hundreds of megabytes.
        self._thread = ThreadPoolExecutor(1, "images")

    async def expand(self, text: str, images: Sequence[pb.Image]) -> tuple[str, list[Tile]]:
        """The prompt with each placeholder written out, and the tiles in order."""
        first, *after = text.split(_PLACEHOLDER)
        rule = f"has {len(images)} images, but the prompt has {len(after)} of {_PLACEHOLDER}"
        require(len(after) == len(images), "messages", f"{rule}, which text may not contain")
        pieces, tiles = [first], list[Tile]()
        for number, (image, following) in enumerate(zip(images, after, strict=True), 1):
            rule = "may have only auto, low or high as an image's detail"
            require(image.detail in ("", "auto", "low", "high"), "messages", rule)
            loop = asyncio.get_running_loop()
            tiled = await loop.run_in_executor(self._thread, self._read, image, number)
            pieces += [tiled.text, following]
            tiles += tiled.tiles
            self._check_count(len(tiles), number)
        return "".join(pieces), tiles

    def _check_count(self, tiles: int, images: int) -> None:
        vision = self._vision
        limit = min(self._context // vision.tokens, MAX_TILE_BYTES // (3 * vision.tile_size**2))
        if tiles > limit:
            raise ContextLengthError(
                f"the first {images} images make {tiles} tiles of {vision.tokens} tokens, and the "
                f"limit is {limit}; send fewer, or set their detail to low",
                "messages",
            )

    def _read(self, image: pb.Image, number: int) -> _TiledImage:
        options = {"do_image_splitting": False} if image.detail == "low" else {}
        cut = self._processor(
            [[_decode(image.data, number)]],
            **dict.fromkeys(("do_rescale", "do_normalize", "do_pad", "do_convert_rgb"), False),
            return_row_col_info=True,
            **options,
        )
        run, rows, columns = (
            _PLACEHOLDER * self._vision.tokens,
            cut["rows"][0][0],
            cut["cols"][0][0],
        )
        lines = [
            "".join(f"{_FENCE}<row_{row}_col_{column}>{run}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        tiles = [Tile.of(0, pixels.astype("uint8").tobytes()) for pixels in cut["pixel_values"][0]]
        return _TiledImage(f"{grid}{_FENCE}<global-img>{run}{_FENCE}", tiles)

    def place(self, tiles: Sequence[Tile], tokens: Sequence[int]) -> tuple[Tile, ...]:
        """Gives each tile the position in the prompt at which its tokens start."""
        positions = [at for at, token in enumerate(tokens) if token == self._vision.image_token]
        rule = "cannot have images: the model's tokenizer and config.json disagree on their token"
        require(len(positions) == len(tiles) * self._vision.tokens, "messages", rule)
        starts = positions[:: self._vision.tokens]
        return tuple(tile._replace(start=at) for tile, at in zip(tiles, starts, strict=True))
