"""What a router knows of its model: everything but the weights."""

import hashlib
from dataclasses import dataclass, field
from importlib.metadata import version

from common.cluster.settings import ModelSettings, RouterSettings
from common.kv.handoff import split_fingerprint, with_adapter
from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.files import ModelFiles
from common.model.generation import configured_end_tokens, generation_config
from common.model.lookup import find_model
from common.model.text import text_digests
from kvrelay import NotFoundError, UnavailableError
from kvrelay.v1.cluster_pb2 import TextDigests, WorkerStatus
from kvrelay.v1.inference_pb2 import Sampling
from router_svc.cluster.adapters import Adapter
from router_svc.preprocess.chat.template_file import read_template
from router_svc.preprocess.encoder_inputs import ServedEncoder
from router_svc.preprocess.images import ImageReader
from router_svc.preprocess.sampling_defaults import sampling_defaults
from router_svc.preprocess.vocabulary import Vocabulary


def fingerprint_parts(system_fingerprint: str) -> tuple[str, str, str]:
    """The workers' fingerprint, any adapter's tag, and the router's text digest."""
    with_tag, _, text_digest = system_fingerprint.partition("-")
    return *split_fingerprint(with_tag), text_digest


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    files: ModelFiles
    vocab_size: int
    context: int
    end_tokens: frozenset[int]
    defaults: Sampling
    vocabulary: Vocabulary
    images: ImageReader | None
    text_digest: str  # covers everything on the router's side that can change a reply
    text: TextDigests = field(default_factory=TextDigests)  # for comparing with workers' models
    layers: int = 0
    has_rope: bool = False
    encoders: tuple[ServedEncoder, ...] = ()  # those that are served beside it
    others: tuple[str, ...] = ()  # the names of the router's other language models

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def revision(self) -> str:
        return self.files.revision

    @property
    def needs_parts(self) -> bool:
        """Whether its template takes even a chat without images as lists of parts."""
        return bool(self.images and self.images.needs_parts)

    @property
    def status(self) -> WorkerStatus:
        return WorkerStatus(
            model=self.name,
            revision=self.revision,
            max_model_len=self.context,
            text=self.text,
            encoders=[own.status for own in self.encoders],
        )

    def check_name(self, name: str) -> None:
        if name and name not in self.names:
            known = " or ".join(map(repr, self.names + self.others))
            if task := next((own.status.task for own in self.encoders if name in own.names), ""):
                raise NotFoundError(f"{name!r} is the {task} model; the language model is {known}")
            raise NotFoundError(f"the model {name[:256]!r} is not served here; this is {known}")

    def name_with(self, adapter: Adapter | None) -> str:
        return adapter.name if adapter else self.name

    def system_fingerprint(self, worker_fingerprint: str, adapter: Adapter | None) -> str:
        """What a reply reports: its workers' fingerprint, its adapter's, and the router's part."""
        source = adapter.source if adapter else None
        return f"{with_adapter(worker_fingerprint, source)}-{self.text_digest}"

    def resumed_on(self, system_fingerprint: str) -> tuple[str, str]:
        """The workers' fingerprint and the adapter's tag. Refuses what this router would change."""
        fingerprint, tag, text_digest = fingerprint_parts(system_fingerprint)
        if (fingerprint or tag) and text_digest != self.text_digest:
            problem = "this reply began with another tokenizer, template or --max-model-len"
            raise UnavailableError(problem)
        return fingerprint, tag

    def stop_tokens(self, sampling: Sampling) -> list[int]:
        return [*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.end_tokens)]


def _flags_that_change_replies(context: int, full_context: int, router: RouterSettings) -> str:
    """Flags at their defaults are left out, so that adding one here changes no fingerprint."""
    flags = {
        "max_model_len": (context, full_context),
        "corpus_chunk_tokens": (router.corpus_chunk_tokens, RouterSettings.corpus_chunk_tokens),
        "corpus_key_layers": (router.corpus_key_layers, RouterSettings.corpus_key_layers),
    }
    return "".join(
        f" {name}={value}" for name, (value, default) in flags.items() if value != default
    )


def load_served_model(settings: ModelSettings, router: RouterSettings) -> ServedModel:
    files = find_model(
        settings.model, settings.revision, weights=False, tokenizer=settings.tokenizer
    )
    spec = read_spec(files.json("config.json"))
    if files.tokenizer_json is None:
        raise StartupError(
            f"{files.location} has no tokenizer files; copy tokenizer.json and "
            "tokenizer_config.json from the model that it was made from, or name that model with "
            "--tokenizer"
        )
    vocabulary = Vocabulary(files, read_template(router.chat_template))
    ends = {*configured_end_tokens(files), vocabulary.eos_token_id}
    end_tokens = sorted(end for end in ends if end is not None and 0 <= end < spec.vocab_size)
    defaults = sampling_defaults(generation_config(files))
    context = spec.context_within(settings.max_model_len)
    images = ImageReader(files, spec.vision, context) if spec.vision else None
    described = repr(
        (vocabulary.description(), end_tokens, defaults.SerializeToString(), version("llguidance"))
    ) + (repr(images.description) if images else "")
    described += _flags_that_change_replies(context, spec.context, router)
    return ServedModel(
        names=settings.names,
        files=files,
        vocab_size=spec.vocab_size,
        context=context,
        images=images,
        end_tokens=frozenset(end_tokens),
        defaults=defaults,
        vocabulary=vocabulary,
        text_digest=hashlib.sha256(described.encode()).hexdigest()[:8],
        text=TextDigests(**text_digests(files, spec)),
        layers=len(spec.layers),
        has_rope=not spec.learned_positions,
        encoders=tuple(map(ServedEncoder, settings.encoders)),
    )
