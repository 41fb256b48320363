"""Tiny models with random weights, a real tokenizer, and each kind of cache or input."""

import base64
import io
import json
import random

import safetensors.torch
import torch
import transformers
from PIL import Image

from tests.support.engines import MODEL

CONTEXT = 1024
WINDOW = 256

_COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    # Ten times the usual spread, so that attention is sharp and wrong KV shows in the answer.
    "initializer_range": 0.2,
}
_ATTENTION = {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_KINDS = {
    "full": ("Llama", {**_ATTENTION, "head_dim": 32}),
    "wide": (  # 256 KiB of KV a token, for little compute
        "Llama",
        {
            "intermediate_size": 128,
            "num_hidden_layers": 32,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "head_dim": 128,
        },
    ),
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
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _config(kind, tokenizer, context):
    name, shape = _KINDS[kind]
    return getattr(transformers, f"{name}Config")(
        vocab_size=len(tokenizer), max_position_embeddings=context, **{**_COMMON, **shape}
    )


def save_model(folder, kind, seed=0, context=CONTEXT):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = _config(kind, tokenizer, context)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_agent_model(folder):
    """The "full" model with tokens for reasoning. Under a grammar it writes little white space."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(["<think>", "</think>"])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(_config("full", tokenizer, CONTEXT))
    texts = tokenizer.batch_decode([[each] for each in range(len(tokenizer))])
    model.lm_head.weight.data *= torch.tensor([[4.0 * bool(text.strip())] for text in texts])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_vision_model(folder):
    """Idefics3, since vLLM's other small ones need torchvision."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}  # four tiles
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes),
        tokenizer,
        image_seq_len=4,
        chat_template=_TEMPLATE,
    )
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
    vision = transformers.Idefics3VisionConfig(
        hidden_size=_COMMON["hidden_size"],
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=56,
        patch_size=14,
    )
    config = transformers.Idefics3Config(
        vision_config=vision,
        text_config=_config("full", tokenizer, context=4096),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def save_adapter(folder, seed, layers="model.layers"):
    """LoRA for the "full" or vision model, in PEFT's format. It changes every layer's values."""
    folder.mkdir()
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.{layers}.{layer}.self_attn.v_proj.lora_{half}.weight": (
            torch.randn(shape) * 0.2
        )
        for layer in range(_COMMON["num_hidden_layers"])
        for half, shape in (("A", (8, 64)), ("B", (64, 8)))
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def png(seed, side=56):
    """Noise, in base64. It does not compress: a side of 1,650 makes over 10 MiB."""
    data = io.BytesIO()
    pixels = random.Random(seed).randbytes(3 * side * side)
    Image.frombytes("RGB", (side, side), pixels).save(data, "PNG")
    return base64.b64encode(data.getvalue()).decode()
