"""Makes the ops of a worker that runs on a GPU."""

import os

from common.cluster.settings import EngineSettings
from common.engine.ops.interface import Ops
from common.machine.errors import StartupError
from common.machine.folders import cache_folder
from common.model.spec import ModelSpec


def cuda_ops(engine: EngineSettings, spec: ModelSpec, threads: int) -> Ops:
    on_cpu, int8 = engine.cuda_on_cpu and engine.backend == "cuda", engine.kv_cache_dtype == "int8"
    # Triton reads these variables when it is imported, so they are set first.
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder(engine.cache_dir) / "triton"))
    if on_cpu:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        from common.engine.ops.cuda.device import Card, Device
        from common.engine.ops.cuda.ops import CudaOps

        return CudaOps(Device() if on_cpu else Card(), threads if on_cpu else 1, int8=int8)
    except (ImportError, RuntimeError) as error:
        raise StartupError("cannot use the GPU: " + str(error).partition("\n")[0]) from None
