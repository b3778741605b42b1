"""The digest of each family's logits, on weights that are the same on every machine."""

from common.engine.selftest.tiny_model import NoiseWeights


class SmallNoise(NoiseWeights):
    """Matrices are scaled down, or each softmax and gate would be saturated."""

    def tensor(self, name, *shape, index=None):
        return super().tensor(name, *shape, index=index) / (4 if len(shape) == 2 else 1)


GOLDEN = {
    "llama": "0cce490177bf",
    "mistral": "c4d407139628",
    "qwen2": "d133a9e1cda9",
    "qwen3": "c54bb7dc91e5",
    "granite": "49e11dec2279",
    "gpt2": "c624f6d8dcf9",
    "gpt_neox": "39940324616d",
    "mixtral": "5d7249021f65",
    "qwen3_moe": "72ade262c20f",
    "granitemoe": "0c3d3db393ec",
    "deepseek_v2": "ca82738aa7d8",
    "deepseek_v3": "4a0ce4de07a8",
    "idefics3": "fbd7a5ba5aca",
    "smollm3": "b63b4cbbf798",
    "olmo2": "0c8da6ffd801",
    "olmo3": "c14f169ee493",
    "phi3": "86040603fa95",
    "ministral3": "dddaddc67d2b",
    "glm4_moe": "b55f59a0b3bb",
    "minimax_m2": "3b8f2b2751fe",
    "gpt_oss": "f2b48e81c10e",
    "gemma3_text": "888e66081fc2",
    "gemma4_text": "336aab4cb3e4",
    "qwen3_5_text": "747684cde1f5",
    "qwen3_5_moe_text": "4f1355f9a252",
    "qwen3_next": "d22045ce9ad8",
    "granitemoehybrid": "d32e55969383",
    "nemotron_h": "3e7b51cd0deb",
    "lfm2": "e4c94bcb5653",
}
