"""Searches random vectors: python -m benchmarks.corpora.vector_search [PASSAGES] [WINDOWS]

It runs the store's own code on a real corpus file in the temporary folder, which takes about 450
bytes for each window. Each query is a stored window with noise, so that it has one right answer.
"""

import hashlib
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.inference_pb2 import CorpusOptions
from store_svc.corpora.database import transaction
from store_svc.corpora.selection import select, vector_cosines

_DIMENSIONS, _BATCH, _QUERIES = 384, 4096, 9
_SPACE = pb.Space(kind="vectors", name="random")
_NOISE = 1.7  # times the signal, which leaves a cosine of 0.5


def _vectors(number: int, windows: int) -> NDArray[np.int8]:
    words = np.random.SFC64(number).random_raw(windows * _DIMENSIONS // 8)
    return np.asarray(words).view(np.int8).reshape(windows, _DIMENSIONS)


def _text(number: int) -> str:
    """Every passage has the word "the", which is the worst case for BM25."""
    return f"the item{number % 1000} of lot{number // 1000}"


def _build(path: Path, passages: int, windows: int) -> None:
    for first in range(1, passages + 1, _BATCH):
        request = pb.ShelfKeepRequest(space=_SPACE, centre=bytes(4 * _DIMENSIONS))
        with transaction(path, writes=True, creates=True) as corpus:
            for number in range(first, min(first + _BATCH, passages + 1)):
                passage = pb.StoredPassage(text=_text(number))
                corpus.put(pb.StoredDocument(id=f"{number:08}", passages=[passage]))
                digest = hashlib.sha256(passage.text.encode()).digest()
                data = _vectors(number, windows).tobytes()
                request.passages.add(number=number, text_digest=digest, data=data)
            corpus.prepared.keep(request)


def _query(number: int, windows: int) -> NDArray[np.int8]:
    signal = _vectors(number, windows)[-1].astype(float)
    noisy = signal + np.random.default_rng(number).normal(0, _NOISE * signal.std(), _DIMENSIONS)
    return np.asarray(np.rint(127 * noisy / np.abs(noisy).max()), np.int8)


def _measure(path: Path, selector: str, numbers: list[int], windows: int) -> None:
    times, cpu_times, found = [], [], 0
    for number in numbers:
        options = CorpusOptions(selector=selector, top=16, query=_text(number))
        vector = _query(number, windows).tobytes()
        request = pb.ShelfSelectRequest(options=options, space=_SPACE, vector=vector)
        began, cpu_began = time.perf_counter(), time.process_time()
        with transaction(path) as corpus:
            found += select(corpus, request).numbers[0] == number
        times.append(time.perf_counter() - began)
        cpu_times.append(time.process_time() - cpu_began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    speed = f"{median(times):.2f} s, {median(cpu_times):.2f} s of CPU"
    print(f"{selector}: {speed}; {found} of {len(numbers)} right; at most {peak} MiB", flush=True)


def main(passages: str = "1000000", windows: str = "16") -> None:
    count, each = int(passages), int(windows)
    numbers = np.random.default_rng(0).integers(1, count + 1, _QUERIES).tolist()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.sqlite")
        with ProcessPoolExecutor(1) as builder:  # so that its memory is not counted
            builder.submit(_build, path, count, each).result()
        print(f"{count:,} passages of {each} windows: {path.stat().st_size / 1e9:.2f} GB")
        for selector in ("embedding", "bm25", "hybrid"):
            _measure(path, selector, numbers, each)
        began, cpu_began = time.perf_counter(), time.process_time()
        with transaction(path) as corpus:
            vector_cosines(corpus, _SPACE, _query(numbers[0], each), np.arange(1, count + 1))
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_began
        print(f"a plain product with every vector: {seconds:.1f} s, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
