"""Each GGUF type unpacks to exactly the values that the gguf package gives."""

import gguf
import numpy as np
import pytest

from common.model.quantization import ggml


def random_rows(name, rows, inputs):
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return np.random.default_rng(0).integers(0, 256, (rows, inputs // block * block_bytes), "u1")


@pytest.mark.parametrize("name", ggml.FORMATS)
@pytest.mark.parametrize("rows", [1, 400])  # 400 rows are unpacked in two parts
def test_random_bytes_unpack_to_the_librarys_values(name, rows):
    data = random_rows(name, rows, 768)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
        found = ggml.unpack(name, data).values()
    assert np.isfinite(expected).mean() > 0.5
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", [name for name, own in ggml.FORMATS.items() if own.scale_type])
def test_the_arrays_are_as_their_format_describes_them(name):
    rows = ggml.unpack(name, random_rows(name, 50, 512))
    form = rows.format
    assert (rows.codes.dtype, rows.codes.max()) == (np.uint8, 2**form.bits - 1)
    assert (rows.scales.dtype, rows.scales.shape) == (form.scale_type, (50, 512 // form.block))
    assert (rows.offsets is None) == (form.offset is None)
    if form.sub_block:
        assert rows.sub_scales.dtype == np.int8
        assert rows.sub_scales.shape == (50, 512 // form.sub_block)
        assert (rows.sub_scales.max() < 16) == (form.sub_bits == 4)
    if form.sub_block and form.offset:
        assert (rows.sub_offsets.dtype, rows.sub_offsets.min()) == (np.int8, 0)
