"""Tiny models with random weights, one for each kind of cache, with a real tokenizer."""

import json

import safetensors.torch
import torch
import transformers

from tests.support.engines import MODEL

CONTEXT = 1024
WINDOW = 256

_COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "max_position_embeddings": CONTEXT,
    # Ten times the usual spread, so that attention is sharp and wrong KV shows in the answer.
    "initializer_range": 0.2,
}
_ATTENTION = {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_KINDS = {
    "full": ("Llama", {**_ATTENTION, "head_dim": 32}),
    "sliding": (
        "Gemma3Text",
        {
            **_ATTENTION,
            "head_dim": 32,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "mla": (
        "DeepseekV2",
        {
            **_ATTENTION,
            "num_key_value_heads": 4,
            "kv_lora_rank": 512,  # the CPU kernel knows one latent size: 512 + 64
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
            "q_lora_rank": None,
            "first_k_dense_replace": 4,
        },
    ),
    "recurrent": (
        "GraniteMoeHybrid",
        {
            **_ATTENTION,
            "hidden_size": 128,
            "layer_types": ["mamba", "attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "mamba_n_heads": 8,
            "mamba_d_head": 32,
            "mamba_d_state": 16,
            "mamba_n_groups": 2,
            "mamba_chunk_size": 64,
        },
    ),
}


def save_model(folder, kind, seed=0):
    name, shape = _KINDS[kind]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = getattr(transformers, f"{name}Config")(
        vocab_size=len(tokenizer), **{**_COMMON, **shape}
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_adapter(folder, seed):
    """A LoRA adapter for the "full" model, in PEFT's format. It changes every layer's values."""
    folder.mkdir()
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight": (
            torch.randn(shape) * 0.2
        )
        for layer in range(_COMMON["num_hidden_layers"])
        for half, shape in (("A", (8, 64)), ("B", (64, 8)))
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
