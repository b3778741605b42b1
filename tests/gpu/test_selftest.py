"""What a worker does about a card, or a flash-attn, whose kernels are wrong or vary."""

import logging
import sys
from types import SimpleNamespace

import pytest
import torch

from common.engine.gpu.graphs import GraphDecoder
from common.engine.gpu.selftest import certify_kernels, certify_model
from common.engine.ops.cuda.flash import FLASH_ATTENTIONS, why_not_flash
from common.engine.ops.cuda.tiles import SAFE_TILE, TILES
from common.engine.runner.decoder import Capacity
from common.engine.selftest.tiny_model import NoiseWeights
from common.kv.layout import KvLayout
from common.machine.errors import StartupError
from tests.gpu.devices import ON_CARD, SMALL_SPEC, ChosenDevice, by_name, cuda_ops, slow
from tests.specs import changed


class Faulty(ChosenDevice):
    """Multiplies some launches' results by a factor."""

    def __init__(self, name, factor, when=lambda given: True):
        super().__init__()
        self._name, self._factor, self._when = name, factor, when

    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid, *arguments, **constants)
        given = by_name(kernel, arguments, constants)
        if kernel.__name__ == self._name and self._when(given):
            given["out"].mul_(self._factor)


@pytest.fixture(autouse=True)
def _without_flash_attn(monkeypatch):
    for kind in FLASH_ATTENTIONS:
        monkeypatch.setitem(sys.modules, kind.module, None)


@slow
def test_sound_card_keeps_its_fast_paths_and_other_arithmetic_gets_another_name(caplog):
    ops = cuda_ops()
    assert not ops.reproducible
    name = certify_kernels(ops, SMALL_SPEC)
    assert ops.reproducible and ops.tiles == TILES and not caplog.text
    assert ops.attention.name == "kvrelay's paged attention"
    assert certify_kernels(cuda_ops(), SMALL_SPEC) == name
    assert certify_kernels(cuda_ops(Faulty("linear", 1 + 2**-20)), SMALL_SPEC) != name


def test_kernel_that_is_wrong_or_does_not_run_is_refused_by_name():
    class NoCompiler(ChosenDevice):
        def launch(self, *arguments, **constants):
            raise RuntimeError("Failed to find C compiler.\nMore")

    for device, problem in (
        (Faulty("linear", 1.1), "matmul differs from the reference ops"),
        (NoCompiler(), r"matmul did not run \(Failed to find C compiler.\)"),
    ):
        with pytest.raises(StartupError, match=f"self-test: {problem}; pass --backend native"):
            certify_kernels(ops := cuda_ops(device), SMALL_SPEC)
        assert not ops.reproducible


@slow
def test_kernel_that_varies_with_the_step_and_has_no_safe_path_is_refused_by_name():
    device = Faulty("norm", 1 + 2**-7, lambda given: given["count"] == 1)
    with pytest.raises(StartupError, match="norm gives a row other bits in another step"):
        certify_kernels(cuda_ops(device), SMALL_SPEC)


@slow
def test_card_whose_tiles_disagree_serves_from_one(caplog):
    ops = cuda_ops(Faulty("linear", 1 + 2**-20, lambda given: given["ROWS"] == 16))
    certify_kernels(ops, SMALL_SPEC)
    assert ops.reproducible and ops.tiles == (SAFE_TILE,)
    assert "matmul gives other bits in tiles of another shape" in caplog.text


@slow
def test_card_whose_attentions_disagree_gives_streams_the_shape_of_prompts(caplog):
    class LowTilesDiffer(ChosenDevice):
        def launch(self, kernel, grid, *arguments, **constants):
            super().launch(kernel, grid, *arguments, **constants)
            if kernel.__name__ == "attend" and constants["ROWS"] == 16:
                by_name(kernel, arguments, constants)["partials"][..., :16].mul_(1 + 2**-9)

    certify_kernels(ops := cuda_ops(LowTilesDiffer()), SMALL_SPEC)
    assert ops.reproducible and ops.attention.name.endswith("in one shape")
    assert "attention gives a row other bits in another step" in caplog.text


def small_model(device):
    return GraphDecoder(SMALL_SPEC, NoiseWeights(), cuda_ops(device), Capacity(24, 1, 64, 16))


@slow
def test_real_weights_are_tried_in_every_size_of_step_and_in_every_graph(caplog):
    certify_model(sound := small_model(ChosenDevice()))
    assert list(sound.graphs) == [1, 2, 4, 8, 16, 24] and not caplog.text

    with pytest.raises(StartupError, match="other bits in a step of 24"):
        certify_model(small_model(Faulty("linear", 1.01, lambda given: given["rows"] == 24)))

    in_one_graph = Faulty("linear", 1.01, lambda given: given["rows"] == 8)
    certify_model(decoder := small_model(in_one_graph))
    assert not decoder.graphs and "the graph of 8 rows gives other bits" in caplog.text

    # Only a graph that takes prompts has four places for them.
    in_mixed = Faulty(
        "attend", 1.01, lambda given: given["partials"] is None and len(given["lengths"]) == 4
    )
    certify_model(decoder := small_model(in_mixed))
    assert not decoder.mixed_graphs and "the graph of 24 rows gives other bits" in caplog.text


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        (KvLayout(1, 2, 64, "int8"), "int8"),
        (KvLayout(1, 1, 576, "bfloat16", latent=True), "not 576"),
        (KvLayout(1, 2, 20, "bfloat16"), "not 20"),
    ],
)
def test_what_flash_attn_cannot_serve_has_its_reason(layout, reason):
    assert reason in why_not_flash(layout)


def textbook(
    queries, keys, values, starts, lengths, table, softmax_scale, causal, window_size=None
):
    """A query at a time, from the arguments as flash-attn documents them."""
    results, starts = [], starts.tolist()
    for at, length in enumerate(lengths.tolist()):
        own_keys, own_values = (own[table[at].long()].flatten(0, 1) for own in (keys, values))
        for row in range(starts[at], starts[at + 1]):
            end = length - (starts[at + 1] - 1 - row) if causal else length
            seen = slice(max(0, end - 1 - window_size[0]) if window_size else 0, end)
            own = queries[row].double().view(keys.shape[2], -1, keys.shape[3])
            weights = (torch.einsum("hgd,khd->hgk", own, own_keys[seen].double())) * softmax_scale
            attended = torch.einsum("hgk,khd->hgd", weights.softmax(2), own_values[seen].double())
            results.append(attended.flatten(0, 1))
    return torch.stack(results).bfloat16()


def stand_in(version, stream_factor):
    """For flash-attn, which needs a GPU."""

    def with_kvcache(queries, *kv, cache_seqlens, block_table, num_splits, **options):
        assert num_splits == 1
        starts = torch.arange(len(queries) + 1)
        attended = textbook(queries[:, 0], *kv, starts, cache_seqlens, block_table, **options)
        return attended[:, None] * stream_factor

    def varlen_2(*qkv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, **rest):
        assert (
            max_seqlen_q == cu_seqlens_q.diff().max() and max_seqlen_k >= cu_seqlens_k.diff().max()
        )
        return textbook(*qkv, cu_seqlens_q, cu_seqlens_k.diff(), block_table, **rest)

    def varlen_4(*qkv, cu_seqlens_q, max_seqlen_q, seqused_k, page_table, num_splits, **options):
        assert num_splits == 1 and max_seqlen_q == cu_seqlens_q.diff().max()
        return textbook(*qkv, cu_seqlens_q, seqused_k, page_table, **options), None

    varlen = {"flash-attn": varlen_2, "flash-attn-4": varlen_4}[version]
    return SimpleNamespace(flash_attn_with_kvcache=with_kvcache, flash_attn_varlen_func=varlen)


@slow
@pytest.mark.parametrize(
    ("kind", "stream_factor"),
    [*((own, 1) for own in FLASH_ATTENTIONS), (FLASH_ATTENTIONS[1], 1.01)],
)
def test_flash_attn_is_chosen_only_if_it_passes(kind, stream_factor, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, kind.module, stand_in(kind.package, stream_factor))
    monkeypatch.setattr("common.engine.ops.cuda.flash.metadata.version", lambda _: "9")
    with caplog.at_level(logging.WARNING):
        certify_kernels(ops := cuda_ops(), changed(SMALL_SPEC, window=50))
    assert isinstance(ops.attention, kind) == (stream_factor == 1) == (not caplog.text)


@pytest.mark.skipif(not ON_CARD, reason="flash-attn needs a GPU")
@pytest.mark.parametrize("kind", FLASH_ATTENTIONS)
def test_flash_attn_that_is_installed_passes(kind, monkeypatch):
    monkeypatch.undo()
    try:
        kind()
    except ImportError as error:
        pytest.skip(str(error))
    monkeypatch.setattr("common.engine.gpu.selftest.FLASH_ATTENTIONS", [kind])
    certify_kernels(ops := cuda_ops(), changed(SMALL_SPEC, head_dim=128, window=50))
    assert isinstance(ops.attention, kind)
