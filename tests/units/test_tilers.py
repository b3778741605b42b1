"""How pictures become tiles for Gemma 3 and Qwen3.5, and which are refused."""

import asyncio
import json
import shutil

import pytest
from PIL import Image

import kvrelay
from common.cluster.settings import ModelSettings, RouterSettings
from common.kv.tiles import tile_marks
from common.machine.errors import StartupError
from common.model.families import read_spec
from common.worker.images import read_tiles
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.store_pb2 import Tile
from router_svc.preprocess.images import tile_messages
from router_svc.preprocess.prompts import read_prompt
from router_svc.preprocess.served_model import load_served_model
from tests.pictures import chat, encoded, noise
from tests.tiny_families import tiny_config
from tests.tiny_models import byte_tokenizer
from tests.tiny_vision import read_chat, save_seeing, seeing_config


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {own: save_seeing(own, tmp_path_factory.mktemp(own)) for own in ("gemma3", "qwen3_5")}


def vision_of(family):
    return read_spec(seeing_config(family).to_dict()).vision


@pytest.mark.parametrize(
    ("size", "detail", "grid"),
    [
        ((1, 1), "auto", (2, 2)),
        ((70, 41), "low", (5, 9)),
        ((480, 270), "auto", (34, 60)),  # in tokens, a 1080p screenshot
        ((960, 540), "high", (33, 60)),
        ((960, 540), "low", (12, 21)),
        ((200, 1), "low", (1, 29)),
        ((20, 4000), "low", (226, 1)),
    ],
)
def test_qwen_keeps_a_pictures_shape_within_the_limits(folders, size, detail, grid):
    messages = chat("a", Image.new("RGB", size), detail=detail)
    tokens, tiles = read_chat(folders["qwen3_5"], messages, 4096)
    assert tiles[0].span == (2, *grid, False)
    assert len(tokens) == 4 + grid[0] * grid[1]
    assert read_tiles(tile_messages(tiles), vision_of("qwen3_5")) == tiles


def test_same_bytes_in_another_shape_name_other_blocks(folders):
    wide, tall = (
        read_chat(folders["qwen3_5"], chat(Image.new("RGB", size))) for size in ((48, 16), (16, 48))
    )
    assert (wide[0], wide[1][0].pixels) == (tall[0], tall[1][0].pixels)
    assert tile_marks(wide[1]) != tile_marks(tall[1])


@pytest.mark.parametrize(
    ("family", "parts", "problem"),
    [
        ("qwen3_5", [noise(201, 1)], "image 1 is 201 by 1 pixels; one side may be at most 200"),
        ("qwen3_5", [noise(200, 200)] * 2, "make 1,250 tokens, and the limit is 1,024; .* low"),
        ("qwen3_5", ["<|image_pad|>", noise()], "which text may not contain"),
        ("gemma3", [noise()] * 21, "21 tiles of 49 tokens, and the limit is 20; send fewer$"),
        ("gemma3", ["<start_of_image>", noise()], "which text may not contain"),
        ("gemma3", ["<image_soft_token>", noise()], "may not contain <image_soft_token>"),
    ],
)
def test_bad_picture_is_refused_with_its_cause(folders, family, parts, problem):
    with pytest.raises(kvrelay.InvalidRequestError, match=problem):
        read_chat(folders[family], chat(*parts))


@pytest.mark.parametrize(
    ("family", "pixels", "width"),
    [
        ("gemma3", 56 * 56, 56),
        ("gemma3", 56 * 48, 0),
        ("qwen3_5", 8 * 8, 0),
        ("qwen3_5", 8 * 8, -8),
        ("qwen3_5", 0, 8),
        ("qwen3_5", 12 * 16, 12),
        ("qwen3_5", 8 * 9, 8),
        ("qwen3_5", 8 * 8 * 2049, 8),
    ],
)
def test_worker_refuses_a_tile_of_the_wrong_shape(family, pixels, width):
    with pytest.raises(kvrelay.InvalidRequestError, match="does not fit this model"):
        read_tiles([Tile(pixels=bytes(3 * pixels), width=width)], vision_of(family))


@pytest.mark.parametrize(
    ("family", "changes", "problem"),
    [
        ("gemma3", {"mm_tokens_per_image": 50}, "mm_tokens_per_image is 50"),
        ("gemma3", {"mm_tokens_per_image": 25}, "image_size to 56"),
        ("gemma3", {"vision_config": {"model_type": "clip_vision_model"}}, "clip_vision_model"),
        ("qwen3_5", {"vision_config": {"deepstack_visual_indexes": [1]}}, "deepstack"),
        ("qwen3_5", {"vision_config": {"hidden_act": "silu"}}, "hidden_act"),
    ],
)
def test_encoder_that_would_be_wrong_is_refused_at_start(family, changes, problem):
    with pytest.raises(StartupError, match=problem):
        read_spec(seeing_config(family).to_dict() | changes)


def prompt_of(folder, **message):
    model = load_served_model(ModelSettings(model=str(folder)), RouterSettings())
    wire = pb.GenerateRequest(messages=[{"role": "user", **message}])
    return asyncio.run(read_prompt(wire, model))


@pytest.mark.parametrize(
    ("family", "text"),
    [("mistral3", "ministral3"), ("gemma4", "gemma4_text"), ("gemma3", "gemma3_text")],
)
def test_image_for_a_text_model_is_refused_with_its_family(tmp_path, family, text):
    """This Gemma 3 has no vision_config."""
    config = {"model_type": family, "text_config": tiny_config(text).to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save_pretrained(tmp_path)
    problem = f"only the text model of this {family} checkpoint is served"
    with pytest.raises(kvrelay.InvalidRequestError, match=problem):
        prompt_of(tmp_path, parts=[{"image": {"data": encoded(noise())}}])


def test_fine_tune_whose_template_takes_only_strings_still_chats(folders, tmp_path):
    folder = shutil.copytree(folders["qwen3_5"], tmp_path / "model")
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    assert len(prompt_of(folder, content="Hello").tokens) == 5
