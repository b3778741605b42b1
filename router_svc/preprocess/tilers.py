"""Each family's way to cut a picture into tiles, and the text that stands for them in a prompt.

transformers' image processors do the resizing, so that the pixels are those it would give. A
tiler's `placeholder` is what a chat template writes for an image, and its `token` is the one whose
embedding a tile's features replace. With `needs_parts`, its templates cannot take a message as a
string even in a chat without images.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from common.kv.tiles import Tile
from common.machine.errors import StartupError
from common.model.options import Config
from common.model.spec import Vision

if TYPE_CHECKING:
    from PIL.Image import Image

LOW_DETAIL_TOKENS = 256  # the most for a tile of any size
MOST_ASPECT_RATIO = 200

# Workers normalize the pixels, so that they travel as bytes.
_ONLY_RESIZE = dict.fromkeys(("do_rescale", "do_normalize", "do_convert_rgb"), False)


class ShapeError(Exception):
    """Says what is wrong with a picture's shape."""


class TiledImage(NamedTuple):
    text: str  # what stands for the image in the prompt
    tiles: list[Tile]  # where they start is not known until the prompt is tokenized


def _require_agreement(holds: bool) -> None:
    if not holds:
        raise StartupError("the model's preprocessor_config.json and config.json disagree on tiles")


class Idefics3Tiler:
    """A grid of squares, and then the whole picture in one more."""

    placeholder = token = "<image>"
    has_low_detail, needs_parts = True, True
    _FENCE = "<fake_token_around_image>"

    def __init__(self, config: Config, vision: Vision) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            Idefics3ImageProcessorPil,
        )

        self._processor: Any = Idefics3ImageProcessorPil.from_dict(dict(config))
        self._vision = vision
        _require_agreement(self._processor.max_image_size["longest_edge"] == vision.tile_size)

    def cut(self, image: "Image", *, is_low: bool) -> TiledImage:
        options = _ONLY_RESIZE | ({"do_image_splitting": False} if is_low else {})
        cut = self._processor([[image]], do_pad=False, return_row_col_info=True, **options)
        run, fence = self.token * self._vision.tokens, self._FENCE
        rows, columns = (range(1, cut[name][0][0] + 1) for name in ("rows", "cols"))
        lines = ["".join(f"{fence}<row_{row}_col_{at}>{run}" for at in columns) for row in rows]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        squares = (pixels.astype("uint8").tobytes() for pixels in cut["pixel_values"][0])
        tiles = [Tile.of(self._vision, 0, pixels) for pixels in squares]
        return TiledImage(f"{grid}{fence}<global-img>{run}{fence}", tiles)


class GemmaTiler:
    """One square, whatever the picture's shape and detail."""

    placeholder, token = "<start_of_image>", "<image_soft_token>"
    has_low_detail, needs_parts = False, False

    def __init__(self, config: Config, vision: Vision) -> None:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        self._processor: Any = Gemma3ImageProcessorPil.from_dict(dict(config))
        self._vision, size = vision, self._processor.size
        _require_agreement(size["height"] == size["width"] == vision.tile_size)

    def cut(self, image: "Image", *, is_low: bool) -> TiledImage:
        cut = self._processor([image], do_resize=True, do_pan_and_scan=False, **_ONLY_RESIZE)
        tile = Tile.of(self._vision, 0, cut["pixel_values"][0].astype("uint8").tobytes())
        run = self.token * tile.span.tokens
        return TiledImage(f"\n\n{self.placeholder}{run}<end_of_image>\n\n", [tile])


class QwenTiler:
    """One tile of about the picture's own shape and size."""

    placeholder = token = "<|image_pad|>"
    has_low_detail, needs_parts = True, False

    def __init__(self, config: Config, vision: Vision) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
            Qwen2VLImageProcessorPil,
        )

        self._processor: Any = Qwen2VLImageProcessorPil.from_dict(dict(config))
        self._vision, own = vision, self._processor
        _require_agreement((own.patch_size, own.merge_size) == (vision.patch_size, vision.shuffle))

    def cut(self, image: "Image", *, is_low: bool) -> TiledImage:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        if max(image.size) > MOST_ASPECT_RATIO * min(image.size):
            raise ShapeError(f"one side may be at most {MOST_ASPECT_RATIO} times the other")
        side, size = self._vision.token_side, self._processor.size
        limit = (LOW_DETAIL_TOKENS if is_low else self._vision.tokens) * side**2
        # A small picture's sides are rounded up, which must not take it over the limit.
        least, most = min(size["shortest_edge"], limit // 4), min(size["longest_edge"], limit)
        height, width = smart_resize(image.height, image.width, side, least, most)
        channels = image.resize((width, height), self._processor.resample).split()
        tile = Tile.of(self._vision, 0, b"".join(own.tobytes() for own in channels), width)
        return TiledImage(self.token * tile.span.tokens, [tile])


# By the name of the image processor's family.
TILERS: dict[str, type[Idefics3Tiler | GemmaTiler | QwenTiler]] = {
    "idefics3": Idefics3Tiler,
    "gemma3": GemmaTiler,
    "qwen2_vl": QwenTiler,
}
