"""Records what the installed code promises: python -m tests.released.record FOLDER"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open

from common.model.families import FAMILIES as SERVED_FAMILIES
from tests.chart.rendering import CHART
from tests.cluster.harness import REAL_MODEL, Launcher, as_flags, run
from tests.released import names, replies, stored
from tests.released.models import STORED, build_model
from tests.tiny_families import FAMILIES, auto_class, save_tiny
from tests.tiny_models import BOS, EOS

ROOT = Path(__file__).parents[2]

_DTYPES = {"gpt2": "F32", "mistral": "F16"}  # the other families are saved in BF16
_WITH_INT8 = ("llama", "gpt2", "granitemoe")
_STORED_CONFIG = {
    "vocab_size": 258,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 2048,
}


def succeed(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_json(path, value):
    write(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def keep(folder, copy):
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("lock", "*.lock"))


def stop(cluster):
    """A store saves its blocks as it stops."""
    cluster.assert_untroubled()
    cluster.process.popen.terminate()
    assert cluster.process.popen.wait(60) == 0


def record_recipe(name, saved, release):
    """Keeps the config and the tensors' shapes, but not the weights, of what transformers saved."""
    with safe_open(saved / "model.safetensors", "pt") as file:
        tensors = {key: file.get_slice(key).get_shape() for key in sorted(file.keys())}
    config = json.loads((saved / "config.json").read_text())
    del config["dtype"], config["transformers_version"]
    recipe = {
        "tokenizer": "images" if "vision_config" in config else "text",
        "dtype": _DTYPES.get(name, "BF16"),
        "config": config,
        "tensors": tensors,
    }
    write(release / "models" / f"{name}.json", json.dumps(recipe) + "\n")
    return recipe


def record_tokenizer(saved, folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        if (saved / name).exists():
            content = json.loads((saved / name).read_text())
            if "max_image_size" in content:  # a picture of one tile is then never resampled
                content["size"] = content["max_image_size"]
            write(folder / name, json.dumps(content) + "\n")
    shutil.copy(saved / "chat_template.jinja", folder)


def record_models(release, scratch):
    from transformers import AutoConfig

    assert FAMILIES.keys() == SERVED_FAMILIES.keys(), "a family has no tiny model"
    for family in FAMILIES:
        saved = save_tiny(family, scratch / "saved" / family)
        recipe = record_recipe(family, saved, release)
        record_tokenizer(saved, release / "tokenizers" / recipe["tokenizer"])
    config = AutoConfig.for_model("mixtral", **_STORED_CONFIG)
    auto_class(config).from_config(config).save_pretrained(saved := scratch / "saved" / STORED)
    record_recipe(STORED, saved, release)


def record_replies(release, launch):
    tiny = {}
    variants = [(family, "auto") for family in FAMILIES] + [(own, "int8") for own in _WITH_INT8]
    for family, dtype in variants:
        model = build_model(release, family, launch.folder)
        cluster = launch.serve(model, kv_cache_dtype=dtype)
        images = "vision_config" in FAMILIES[family]
        tiny[f"{family}-{dtype}"] = replies.served_digests(cluster.client, images=images)
        stop(cluster)
    cluster = launch.serve(REAL_MODEL)
    default = replies.served_digests(cluster.client)
    revision = cluster.worker("decode")["revision"]
    write_json(release / "replies.json", {"tiny": tiny, "default": default, "revision": revision})

    load = as_flags(num_prompts=8, random_input_len=200, random_output_len=4, request_rate="1,100")
    files = as_flags(result_filename=release / "bench.json", plot=launch.folder / "bench.png")
    targets = as_flags(ttft_target_ms=1500, itl_target_ms=1000)
    succeed("bench", "--base-url", cluster.url, "--label", "released", *load, *targets, *files)
    stop(cluster)


def record_stored(release, launch):
    data, cache = launch.folder / "written-data", launch.folder / "written-cache"
    cluster = launch.serve(data_dir=data, cache_dir=cache, min_prefill_tokens=1)
    client = cluster.client
    for salt in (None, stored.SALT):
        reply = client.generate(stored.PROMPT, cache_salt=salt, **stored.OPTIONS)
    client.corpus.add(stored.CORPUS, stored.CACHED_DOCUMENTS, prepare=True)
    stop(cluster)
    keep(data / "store-0" / "blocks", release / "data" / "store-0" / "blocks")
    keep(cache / "weights", release / "cache" / "weights")
    shutil.copy(stored.note_of(launch.model, cache), release / "digest-note.json")

    # The other documents come after the blocks were kept, since theirs are many.
    cluster = launch.serve(data_dir=data, cache_dir=cache)
    cluster.client.corpus.add(stored.CORPUS, stored.DOCUMENTS, prepare=True)
    stop(cluster)
    keep(data / "store-0" / "corpora", release / "data" / "store-0" / "corpora")

    cluster = launch.serve(**stored.copy_folders(release, launch.folder / "reopened"))
    client = cluster.client
    expected = {
        "blocks": replies.whole_digest(reply),
        "guessable": replies.whole_digest(client.generate("Guess", **stored.GUESSABLE)),
        "documents": stored.sizes(client),
        "corpus": {way: stored.ask(client, way) for way in stored.CORPUS_OPTIONS},
    }
    write_json(release / "stored.json", expected)
    record_names(release, cluster)
    stop(cluster)

    flags = ("--memory", "2GiB,1GiB", "--json")
    plan = succeed("plan", launch.model.name, *flags, cwd=launch.model.parent)
    write(release / "plan.json", plan)
    fit_head = runpy.run_path(str(ROOT / "scripts" / "fit_head.py"))["fit_head"]
    size = {"tokens": 16_384, "epochs": 12, "vocabulary": stored.HEAD_TOKENS}
    fit_head(str(launch.model), release / "head.safetensors", **size)


def record_names(release, cluster):
    for path in CHART.glob("values*.yaml"):
        shutil.copy(path, release)
    kinds = {
        "sdk": names.sdk_names(),
        "commands": names.command_names(names.command_line()),
        "routes": names.route_names(cluster),
        "metrics": names.metric_names(cluster),
        "helm": names.helm_names(release, names.chart_schema()),
    }
    for kind, lines in kinds.items():
        write(release / "names" / f"{kind}.txt", "\n".join(sorted(lines)) + "\n")
    image = ("--exclude-source-info", "--output", release / "protos.binpb")
    succeed("build", *image, command=["buf"], cwd=ROOT)


def main(release):
    if release.exists():
        sys.exit(f"{release} exists, and a release is recorded only once")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        record_models(release, scratch)
        model = build_model(release, STORED, scratch)
        with Launcher(scratch, scratch / "cache", model) as launch:
            record_stored(release, launch)
            record_replies(release, launch)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
