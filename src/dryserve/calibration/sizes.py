"""The stack of layers whose kernels `dryserve profile` times, and the work in each of them."""

from typing import Any

from msgspec import Struct

VALUE_BYTES = 2


class Sizes(Struct, frozen=True):
    """By default a layer of Llama 3 8B. Four of them are far larger than any GPU's cache, and fit in 4 GiB."""

    layers: int = 4
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    width: int = 14336
    few_tokens: int = 4
    prompt: int = 8192
    decodes: int = 64
    context: int = 4096
    copy_bytes: int = 1 << 28

    @property
    def hidden(self) -> int:
        return self.heads * self.head_dim

    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of each."""
        hidden, width = self.hidden, self.width
        qkv = hidden + 2 * self.kv_heads * self.head_dim
        return [(qkv, hidden), (hidden, hidden), (2 * width, hidden), (hidden, width)] * self.layers

    def weight_bytes(self) -> int:
        return VALUE_BYTES * sum(outputs * inputs for outputs, inputs in self.matrices())

    def matmul_flops(self) -> int:
        return 2 * self.prompt * self.weight_bytes() // VALUE_BYTES

    def kv_bytes(self) -> int:
        return self.layers * self.decodes * self.context * 2 * self.kv_heads * self.head_dim * VALUE_BYTES

    def attention_flops(self) -> int:
        return self.layers * 4 * self.hidden * self.prompt * (self.prompt + 1) // 2

    def config(self) -> dict[str, Any]:
        """A model of these layers, with next to no vocabulary."""
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": 256,
            "max_position_embeddings": 2 * self.prompt,
            "torch_dtype": "bfloat16",
        }


SMALL = Sizes(
    layers=1, heads=4, kv_heads=2, head_dim=32, width=256, prompt=64, decodes=2, context=64, copy_bytes=1 << 20
)
