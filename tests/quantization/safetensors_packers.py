"""Quantises one matrix in each safetensors format, and says what its own library would expand.

compressed-tensors does both itself. AWQ, GPTQ and DeepSeek's FP8 follow their specifications.
The values are float32, which holds them exactly. A library rounds them to the type of the scales.
"""

from dataclasses import dataclass

import numpy as np
import torch


def _round_to_groups(weight, bits, groups, symmetric):
    """Codes, scales and zero points, each with a column for each output, and their values."""
    weight, top = weight.float().T, (1 << bits) - 1
    members = [weight[groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([own.amin(0) for own in members]).clamp(max=0)
    high = torch.stack([own.amax(0) for own in members]).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top).int()
    if symmetric:
        zeros.fill_(1 << (bits - 1))
    codes = ((weight / scales[groups]).round() + zeros[groups]).clamp(0, top).int()
    return codes, scales, zeros, ((codes - zeros[groups]) * scales[groups].float()).T


def _pack(codes, bits):
    """Each row becomes one run of bits, lowest first, cut into int32 words."""
    run = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    run = np.pad(run, ((0, 0), (0, -run.shape[1] % 32))).astype(np.uint8)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(run, 1, "little")).view(np.int32))


def _shuffled(count):
    """Matrices that read the same inputs get the same order, as they do from a real quantiser."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(count))


@dataclass(frozen=True)
class Awq:
    group_size: int = 32

    @property
    def config(self):
        options = {"bits": 4, "group_size": self.group_size, "zero_point": True}
        return {"quant_method": "awq", "version": "gemm"} | options

    def pack(self, module, weight):
        if len(weight) % 8:  # a word holds eight outputs
            return None
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (self.group_size if self.group_size > 0 else inputs)
        codes, scales, zeros, values = _round_to_groups(weight, 4, groups, symmetric=False)

        def evens_first(own):
            return _pack(own.reshape(len(own), -1, 4, 2).transpose(2, 3).flatten(1), 4)

        return {
            "qweight": evens_first(codes),
            "qzeros": evens_first(zeros),
            "scales": scales,
        }, values


@dataclass(frozen=True)
class Gptq:
    bits: int = 4
    group_size: int = 32
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"

    @property
    def config(self):
        return {"quant_method": "gptq"} | vars(self)

    def pack(self, module, weight):
        bits, inputs = self.bits, weight.shape[1]
        places = _shuffled(inputs) if self.desc_act else torch.arange(inputs)
        groups = places // (self.group_size if self.group_size > 0 else inputs)
        codes, scales, zeros, values = _round_to_groups(weight, bits, groups, self.sym)
        if self.checkpoint_format == "gptq_v2":
            qzeros = _pack(zeros, bits)
        elif bits == 3:
            qzeros = _pack((zeros - 1) % 8, bits)
        else:
            qzeros = _pack(zeros, bits) - _pack(torch.ones(1, 32 // bits, dtype=torch.int32), bits)
        stored = {"qweight": _pack(codes.T, bits).T, "qzeros": qzeros, "scales": scales}
        return stored | {"g_idx": groups.int()}, values


@dataclass(frozen=True)
class Fp8:
    block: tuple[int, int] | None = None

    @property
    def config(self):
        scheme = "dynamic" if self.block else "static"
        options = {"activation_scheme": scheme, "weight_block_size": self.block}
        return {"quant_method": "fp8", "fmt": "e4m3"} | options

    def pack(self, module, weight):
        (outputs, inputs), (down, across) = weight.shape, self.block or weight.shape
        bands = weight.float().abs().split(down)
        scales = (
            torch.tensor([[own.max() for own in band.split(across, 1)] for band in bands]) / 448
        )
        each = torch.kron(scales, torch.ones(down, across))[:outputs, :inputs]
        codes = (weight.float() / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = {"weight_scale_inv": scales}
        if not self.block:
            stored = {"weight_scale": scales.reshape(()), "input_scale": torch.tensor(0.1)}
        return stored | {"weight": codes}, codes.float() * each


class Compressed:
    """Takes each config group's `weights`, under the group's target."""

    def __init__(self, stored, groups, *, ignore=()):
        self._stored, self._groups, self._ignore = stored, groups, list(ignore)

    def _schemes(self):
        from compressed_tensors.quantization import QuantizationScheme

        # The library's newest releases no longer write act-order, so `pack` adds it.
        return {
            target: QuantizationScheme(targets=[target], weights=weights | {"actorder": None})
            for target, weights in self._groups.items()
        }

    @property
    def config(self):
        from compressed_tensors.quantization import QuantizationConfig

        config = QuantizationConfig(
            config_groups=self._schemes(),
            format=self._stored,
            ignore=self._ignore,
            quantization_status="compressed",
        ).model_dump(mode="json")
        for target, weights in self._groups.items():
            config["config_groups"][target]["weights"]["actorder"] = weights.get("actorder")
        return config

    def pack(self, module, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.utils.match import is_match, match_targets

        kind = torch.nn.Embedding if "embed_tokens" in module else torch.nn.Linear
        layer = kind(1, 1)
        targets = match_targets(module, layer, self._groups)
        if not targets or is_match(module, layer, self._ignore):
            return None
        scheme, inputs = self._schemes()[targets[0]], weight.shape[1]
        reorders = self._groups[targets[0]].get("actorder") == "group"
        compressor = BaseCompressor.get_value_from_registry(self._stored)
        places = _shuffled(inputs) if reorders else torch.arange(inputs)
        in_groups = weight[:, places.argsort()]
        scale, zero_point = observe(in_groups, scheme.weights)
        state = {"weight": in_groups, "weight_scale": scale, "weight_zero_point": zero_point}
        stored = compressor.compress(state, scheme)
        exact = compressor.decompress(stored | {"weight_scale": scale.float()}, scheme)["weight"]
        assert torch.equal(exact.to(scale.dtype), compressor.decompress(stored, scheme)["weight"])
        if reorders:
            from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

            bits = scheme.weights.num_bits
            codes = unpack_from_int32(stored["weight_packed"], bits, weight.shape)
            stored["weight_packed"] = pack_to_int32(codes[:, places], bits)
            stored["weight_g_idx"] = (places // scheme.weights.group_size).int()
        return stored, exact[:, places]


def observe(weight, args):
    """The scales and zero points that compressed-tensors makes of each block's extremes."""
    from compressed_tensors.quantization.utils import calculate_qparams

    down, across = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]

    def largest(values):
        return torch.max_pool2d(values[None].float(), (down, across), ceil_mode=True)[0].to(values)

    found = calculate_qparams(-largest(-weight), largest(weight), args)
    return [own.reshape(1) if args.strategy == "tensor" else own for own in found]
