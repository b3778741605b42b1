"""What a GPU worker does between loading its weights and serving."""

import logging
import time
from collections.abc import Sequence

from common.cluster.settings import EngineSettings
from common.engine.gpu.exact_selftest import certify_native_bits
from common.engine.gpu.graphs import GraphDecoder
from common.engine.gpu.selftest import certify_kernels, certify_model
from common.engine.ops.cuda.exact.ops import ExactOps
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.interface import Ops
from common.engine.runner.decoder import Decoder
from common.machine.errors import StartupError
from common.model.quantization.formats import Format
from common.model.spec import ModelSpec
from common.worker.gpu_memory import size_pages

log = logging.getLogger(__name__)


def _certify(ops: CudaOps, spec: ModelSpec, formats: Sequence[Format]) -> str:
    if isinstance(ops, ExactOps):
        return certify_native_bits(ops, spec, formats)
    return certify_kernels(ops, spec, formats)


def certify_beside(serving: Ops, ops: Ops, spec: ModelSpec, formats: Sequence[Format]) -> str:
    """Tests new formats on `ops`, which must then have chosen the kernels that are serving."""
    assert isinstance(serving, CudaOps)
    assert isinstance(ops, CudaOps)
    numerics = _certify(ops, spec, formats)
    if (ops.tiles, ops.attention.name) != (serving.tiles, serving.attention.name):
        raise StartupError("the GPU's self-test chose other kernels for it; that needs new workers")
    return numerics


def prepare_card(
    decoder: Decoder, settings: EngineSettings, most_pages: int, formats: Sequence[Format] = ()
) -> tuple[int, str]:
    """Returns how many pages the decoder now has, and the digest of its arithmetic."""
    ops, began = decoder.ops, time.monotonic()
    assert isinstance(ops, CudaOps)
    log.info("testing %s; the first start also compiles its kernels", ops.device.name)
    numerics = _certify(ops, decoder.spec, formats)
    pages = size_pages(decoder, settings, most_pages)
    if isinstance(decoder, GraphDecoder):  # a rank cannot run a step before its group has formed
        certify_model(decoder)
    log.info(
        "%s passed the self-test in %.0f s, with %s",
        *(ops.device.name, time.monotonic() - began, ops.attention.name),
    )
    return pages, numerics
