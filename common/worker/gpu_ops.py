"""Makes the ops of a worker that runs on a GPU."""

import os

from common.cluster.settings import EngineSettings
from common.engine.backends import choose_ops
from common.engine.ops import has_native_ops
from common.engine.ops.interface import Ops
from common.machine.errors import StartupError
from common.machine.folders import cache_folder
from common.model.spec import ModelSpec

_MOST_SAMPLING_THREADS = 8


def _host_ops(engine: EngineSettings, spec: ModelSpec, threads: int) -> Ops:
    if not has_native_ops():
        raise StartupError(
            "--gpu-numerics cpu needs the native ops, which this install lacks; install a C++ "
            "compiler and Python's headers, and reinstall kvrelay"
        )
    return choose_ops(
        *("native", engine.isa, "bfloat16", min(threads, _MOST_SAMPLING_THREADS)),
        int8=engine.kv_cache_dtype == "int8",
        float32_inputs=spec.float32_inputs,
    )


def cuda_ops(engine: EngineSettings, spec: ModelSpec, threads: int) -> Ops:
    on_cpu, int8 = engine.cuda_on_cpu and engine.backend == "cuda", engine.kv_cache_dtype == "int8"
    # Triton reads these variables when it is imported, so they are set first.
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder(engine.cache_dir) / "triton"))
    if on_cpu:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        from common.engine.ops.cuda.device import Card, Device
        from common.engine.ops.cuda.exact.ops import ExactOps
        from common.engine.ops.cuda.ops import CudaOps

        device, torch_threads = (Device(), threads) if on_cpu else (Card(), 1)
        if engine.gpu_numerics == "fast":
            return CudaOps(device, torch_threads, int8=int8)
        native = _host_ops(engine, spec, threads)
        return ExactOps(device, torch_threads, native, float32_inputs=spec.float32_inputs)
    except (ImportError, RuntimeError) as error:
        raise StartupError("cannot use the GPU: " + str(error).partition("\n")[0]) from None
