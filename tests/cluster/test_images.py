"""Pictures go through prefill's encoder, the store and decode."""

import base64
import io
import os
import signal
import struct
import zlib

import numpy as np
import openai
import pytest
from PIL import Image

import kvrelay
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt
from tests.pictures import Oracle, chat, disc, encoded, noise
from tests.tiny_families import TILE_TOKENS

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def shared_seeing(module_launch, family_model):
    return module_launch.serve(family_model("idefics3"), max_num_batched_tokens=40)


@pytest.fixture
def seeing(shared_seeing):
    yield shared_seeing
    shared_seeing.assert_untroubled()


def ask(cluster, *parts, detail="auto", **options):
    return cluster.client.generate(chat(*parts, detail=detail), **SAMPLED | options)


def tiles_encoded(cluster):
    return [cluster.counters(role)["encoded_tiles"] for role in ("prefill", "decode")]


def test_prompt_logprobs_see_the_pictures_as_a_score_does(seeing):
    parts = "Is ", noise(seed=9), " red?"
    scores = seeing.client.score(chat(*parts), logprobs=1).logprobs
    assert ask(seeing, *parts, prompt_logprobs=1).prompt_logprobs == [None, *scores]


def test_receipt_has_the_picture_and_a_replay_takes_no_features_from_the_store(seeing):
    reply = ask(seeing, "Is ", noise(seed=11), " red?", return_receipt=True)
    before, only_prefill = tiles_encoded(seeing), {"workers": [reply.trace.prefill_worker]}
    assert seeing.client.verify(reply.receipt | only_prefill).reproduced
    assert tiles_encoded(seeing) == [before[0], before[1] + 5]
    image = reply.receipt["request"]["messages"][0]["parts"][1]["image"]
    image["data"] = base64.b64encode(encoded(noise(seed=10))).decode()
    assert seeing.client.verify(reply).difference.kind in ("token", "logprob")


@pytest.mark.parametrize("detail", ["auto", "low"])
def test_logprobs_match_transformers(seeing, family_model, detail):
    oracle, first, second = Oracle(family_model("idefics3")), noise(seed=1), noise(30, 90, seed=2)
    messages = chat("Compare ", first, " with ", second, "?", detail=detail)
    reply = seeing.client.generate(messages, **SAMPLED, suppress_tokens=[258])
    assert reply.usage.prompt_tokens == oracle.inputs(messages)["input_ids"].shape[1]

    def error(messages):
        ours = [each.logprob for each in reply.logprobs]
        return np.abs(oracle.logprobs(messages, reply.token_ids) - ours).mean()

    turned = first.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert (
        error(messages)
        < 0.01
        < error(chat("Compare ", turned, " with ", second, "?", detail=detail))
    )


def test_second_question_skips_the_encoder_and_another_picture_misses_the_cache(seeing):
    picture, before = noise(), tiles_encoded(seeing)
    first = ask(seeing, picture, "What is it?")
    assert first.usage.prompt_tokens > 5 * TILE_TOKENS
    assert tiles_encoded(seeing) == [before[0] + 5, before[1]]

    assert (
        ask(seeing, picture, "Where is it?").usage.cached_tokens >= first.usage.prompt_tokens - 40
    )
    moved = ask(seeing, "Other words first. ", picture)
    assert moved.usage.cached_tokens == 0
    assert tiles_encoded(seeing) == [before[0] + 5, before[1]]

    other = ask(seeing, noise(), "What is it?")
    assert other.usage.cached_tokens <= 16  # the words before it
    assert other.logprobs != first.logprobs


def test_decode_gets_the_features_of_its_tail_through_the_store(seeing):
    before = tiles_encoded(seeing)
    for padding in range(16):  # so that the prompt's last block begins at every place in the tile
        reply = ask(seeing, "." * padding, noise(), detail="low", max_tokens=1)
        assert reply.trace.prefill_worker
    assert tiles_encoded(seeing) == [before[0] + 16, before[1]]


def test_reply_is_the_same_in_any_batch_chunk_cache_or_topology(seeing, launch, family_model):
    chats = [chat(noise(), "?" * count, noise(20, 90)) for count in (0, 7, 30)] + [chat("Hi")]
    single = launch.serve(family_model("idefics3"), prefill_workers=0, store_nodes=0, threads=1)
    expected = [bits(single.client.generate(messages, **SAMPLED)) for messages in chats]
    for _ in ("cold", "cached"):
        replies = at_once(lambda messages: seeing.client.generate(messages, **SAMPLED), chats)
        assert [bits(reply) for reply in replies] == expected
        assert all(reply.reproducible for reply in replies)
    score = seeing.client.score(chats[0], replies[0].token_ids, logprobs=3)
    assert score.logprobs == replies[0].logprobs

    options, pid = SAMPLED | {"max_tokens": 700}, single.worker("decode")["pid"]
    for number, chunk in enumerate(single.client.stream(chats[0], **options)):
        if number == 0:
            os.kill(pid, signal.SIGKILL)
        reply = chunk.reply
    assert (bits(reply), reply.trace.resumes) == (
        bits(seeing.client.generate(chats[0], **options)),
        1,
    )


def _rotated(picture, kind):
    (exif := Image.Exif())[0x0112] = 6
    return encoded(picture.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, lossless=True)


def test_every_way_to_give_one_picture_gives_one_reply(seeing, tmp_path):
    picture = noise()
    picture.paste("white", (0, 0, 20, 20))
    (clear := picture.convert("RGBA")).paste((9, 9, 9, 0), (0, 0, 20, 20))
    (path := tmp_path / "picture").write_bytes(encoded(picture))
    same = [path, encoded(picture, "WEBP", lossless=True), clear, encoded(clear)]
    same += [_rotated(picture, kind) for kind in ("PNG", "WEBP")]
    expected = ask(seeing, picture)
    assert [bits(ask(seeing, each)) for each in same] == [bits(expected)] * len(same)

    url = "data:image/png;base64," + base64.b64encode(encoded(picture)).decode()
    with openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none") as client:
        answer = client.chat.completions.create(
            model="tiny",
            messages=[
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
            ],
            **{name: SAMPLED[name] for name in ("max_tokens", "temperature", "seed")},
            extra_body={"ignore_eos": True},
        )
    assert answer.choices[0].message.content == expected.text


def test_grey_palette_and_jpeg_pictures_are_read_as_their_colours(seeing):
    grey, palette = noise().convert("L"), noise().convert("P")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    jpegs = [encoded(noise().convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")]
    pairs = [(encoded(grey), grey), (encoded(deep), grey), (encoded(palette, "GIF"), palette)]
    for given, meant in pairs + [(data, Image.open(io.BytesIO(data))) for data in jpegs]:
        assert bits(ask(seeing, given)) == bits(ask(seeing, meant.convert("RGB")))


def test_request_of_ten_megabytes_is_served(seeing):
    data = encoded(noise(2000, 1750), compress_level=0)
    assert len(data) > 10_000_000
    assert len(ask(seeing, data).token_ids) == SAMPLED["max_tokens"]


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
def test_picture_of_an_odd_shape_is_served(seeing, size):
    assert ask(seeing, noise(*size)).finish_reason == "length"


def _claiming_size(width, height):
    data = bytearray(encoded(noise()))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ([b"plain words"], "image 1 is not PNG, JPEG, WebP or GIF"),
        ([b""], "image 1 is not PNG"),
        ([encoded(noise(), "TIFF")], "image 1 is not PNG"),
        ([noise(), encoded(noise())[:2000]], "image 2 is broken"),
        ([_claiming_size(60_000, 60_000)], "60,000 by 60,000 pixels; the limit is 50,000,000"),
        ([noise()] * 9, "make 45 tiles .* the limit is 40"),
        (["an <image> in words", noise()], "which text may not contain"),
    ],
    ids=["text", "empty", "tiff", "cut", "enormous", "too-many", "placeholder"],
)
def test_bad_picture_is_refused_with_its_cause(seeing, parts, problem):
    with pytest.raises(kvrelay.InvalidRequestError, match=problem):
        ask(seeing, *parts)


def test_server_fetches_no_url_and_reads_no_path(seeing, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(encoded(noise()))
    for part in (
        {"type": "image_url", "image_url": {"url": f"{seeing.url}/health"}},
        {"type": "image_url", "image_url": {"url": path.as_uri()}},
        {"type": "image", "image": str(path)},
    ):
        body = {"model": "tiny", "messages": [{"role": "user", "content": [part]}]}
        response = seeing.http("/v1/chat/completions", body)
        assert (response.status, "fetches nothing" in response.text) == (400, True)


def test_model_without_an_encoder_refuses_pictures(cluster):
    with pytest.raises(kvrelay.InvalidRequestError, match="image"):
        ask(cluster, noise())


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_smolvlm_answers_as_it_does_under_transformers(launch):
    cluster, oracle = launch.serve(SMOLVLM, kv_cache_memory="256MiB"), Oracle(SMOLVLM)
    tiles = []
    for colour, detail in (("red", "auto"), ("blue", "low"), ("green", "low")):
        messages = chat(disc(colour), "What colour is the circle?", detail=detail)
        reply = cluster.client.generate(messages, temperature=0, cache_salt=new_salt())
        inputs = oracle.inputs(messages)
        (theirs,) = oracle.model.generate(**inputs, do_sample=False, max_new_tokens=30)
        assert theirs[reply.usage.prompt_tokens :].tolist() == reply.token_ids
        assert colour in reply.text.lower()
        tiles += [tile.numpy().tobytes() for tile in inputs["pixel_values"][0]]
    # The blank tiles are equal, and the encoder sees them once.
    assert (len(tiles), tiles_encoded(cluster)) == (13 + 2, [len(set(tiles)), 0])
    cluster.assert_untroubled()
