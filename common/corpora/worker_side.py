"""Where corpora plug into a prefill or decode worker."""

from common.corpora.encoder import Encoder
from common.corpora.reuse import PassageLoader
from common.worker.worker import Worker


def serve_corpora(worker: Worker) -> None:
    Encoder(worker).register()
    worker.loaders.append(PassageLoader(worker))
