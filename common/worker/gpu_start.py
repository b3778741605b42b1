"""What a GPU worker does between loading its weights and serving."""

import logging
import time

from common.cluster.settings import EngineSettings
from common.engine.gpu.graphs import GraphDecoder
from common.engine.gpu.selftest import certify_kernels, certify_model
from common.engine.ops.cuda.ops import CudaOps
from common.engine.runner.decoder import Decoder
from common.worker.gpu_memory import size_pages

log = logging.getLogger(__name__)


def prepare_card(decoder: Decoder, settings: EngineSettings, most_pages: int) -> tuple[int, str]:
    """Returns how many pages the decoder now has, and the digest of its arithmetic."""
    ops, began = decoder.ops, time.monotonic()
    assert isinstance(ops, CudaOps)
    log.warning(
        "the cuda back end has been run only in Triton's interpreter, never on a GPU; "
        "check this card with scripts/gpu-report, or pass --backend native"
    )
    log.info("testing %s; the first start also compiles its kernels", ops.device.name)
    numerics = certify_kernels(ops, decoder.spec)
    pages = size_pages(decoder, settings, most_pages)
    if isinstance(decoder, GraphDecoder):  # a rank cannot run a step before its group has formed
        certify_model(decoder)
    log.info(
        "%s passed the self-test in %.0f s, with %s",
        *(ops.device.name, time.monotonic() - began, ops.attention.name),
    )
    return pages, numerics
