"""The requests whose replies are recorded, and a reply's digest."""

import base64
import hashlib
import io
import json

from PIL import Image

from tests.released.models import noise

_SHARED = {"max_tokens": 24, "logprobs": 3, "ignore_eos": True, "seed": 7}
_SHAPED = {
    "temperature": 1.3,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.02,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.2,
    "logit_bias": {9: 2.5},
    "suppress_tokens": [3, 4],
    "seed": -(1 << 40),
}
_CHAT = [{"role": "user", "content": "Name three rivers, and say où est 水."}]
# The longest prompt passes an attention segment's end and every tiny model's sliding window.
_REQUESTS = {
    "greedy": (list(noise("greedy", 1)), _SHARED | {"temperature": 0}),
    "sampled": (list(noise("sampled", 330)), _SHARED | {"temperature": 0.9}),
    "shaped": (list(noise("shaped", 40)), _SHARED | _SHAPED),
    "chat": (_CHAT, {"max_tokens": 12, "seed": 1, "logprobs": 3}),
    "choices": ("Once upon", {"max_tokens": 12, "seed": 2, "logprobs": 0, "n": 3, "stop": [","]}),
    "grammar": (
        _CHAT,
        {"max_tokens": 12, "seed": 3, "logprobs": 0, "structured_outputs": {"regex": "[a-z ]{9}"}},
    ),
}


def recorded(release):
    """Digests by request: under `tiny` for each FAMILY-KV_CACHE_DTYPE, and under `default`."""
    return json.loads((release / "replies.json").read_text())


def digest(value):
    """Covers every bit of a float, since JSON writes them all."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def whole_digest(reply):
    """A digest of every choice's tokens, logprobs, text and ending."""
    assert reply.reproducible
    return digest(
        [
            (own.token_ids, _logprobs(own.logprobs), own.text, own.finish_reason)
            for own in reply.choices
        ]
    )


def _logprobs(logprobs):
    return [(each.token_id, each.logprob, _logprobs(each.top)) for each in logprobs]


def _image_digest(client):
    """The picture is exactly one tile, so that Pillow's resampling has no say."""
    Image.frombytes("RGB", (40, 40), noise("picture", 3 * 40 * 40)).save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    reply = client.generate([{"role": "user", "content": parts}], temperature=0.9, **_SHARED)
    return whole_digest(reply)


def served_digests(client, *, images=False):
    found = {
        name: whole_digest(client.generate(prompt, **options))
        for name, (prompt, options) in _REQUESTS.items()
    }
    score = client.score("The capital of France is", " Paris, of course", logprobs=2)
    found["score"] = digest(_logprobs(score.logprobs))
    return found | ({"image": _image_digest(client)} if images else {})


def changed(client, expected):
    """The requests, of those that a release recorded, whose replies are now others."""
    found = served_digests(client, images="image" in expected)
    return [name for name in expected if found[name] != expected[name]]
