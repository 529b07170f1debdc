"""Converts a SmolLM2 checkpoint to GGUF, since conda-forge's llama.cpp comes without a converter.

Usage: convert.py CHECKPOINT_FOLDER OUTPUT_FILE
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[np.float32]


def main(checkpoint: Path, output: Path) -> None:
    config: dict[str, Any] = json.loads((checkpoint / "config.json").read_text("utf-8"))
    writer = gguf.GGUFWriter(output, "llama")
    describe_network(writer, config)
    describe_tokenizer(writer, config, json.loads((checkpoint / "tokenizer.json").read_text("utf-8")))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size: int = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in read_tensors(checkpoint / "model.safetensors"):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = interleave_halves(tensor, head_size)
        # llama.cpp wants the norms, which are the vectors, at full precision.
        stored = tensor if tensor.ndim == 1 else tensor.astype(np.float16)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def describe_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens: list[str] = sorted(ids, key=ids.__getitem__)
    special: set[str] = {added["content"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """NumPy has no bfloat16, so each value is widened to the float32 whose upper half it is."""
    with path.open("rb") as file:
        header_size: int = struct.unpack("<Q", file.read(8))[0]
        header: dict[str, Any] = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                sys.exit(f"{name} is {entry['dtype']}, and this script reads only BF16")
            start, end = entry["data_offsets"]
            file.seek(8 + header_size + start)
            upper = np.frombuffer(file.read(end - start), np.uint16).astype(np.uint32)
            yield name, np.left_shift(upper, 16).view(np.float32).reshape(entry["shape"])


def interleave_halves(weights: Tensor, head_size: int) -> Tensor:
    """The checkpoint rotates row i of a head with row i + size/2, and llama.cpp rotates neighbouring rows."""
    rows = np.arange(len(weights)).reshape(-1, 2, head_size // 2)
    return weights[rows.transpose(0, 2, 1).ravel()]


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
