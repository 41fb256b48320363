"""A vision-language model and an adapter for it, with random weights. They answer at once."""

import base64
import io
import json
import random

from tests.support.engines import MODEL

_HIDDEN = 64
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _text_config(tokenizer):
    import transformers

    return transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=_HIDDEN,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=4096,
        initializer_range=0.2,
    )


def save_text_model(folder):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(_text_config(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_vision_model(folder):
    """Idefics3, since vLLM's other small ones need torchvision."""
    import torch
    import transformers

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
        hidden_size=_HIDDEN,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=56,
        patch_size=14,
    )
    config = transformers.Idefics3Config(
        vision_config=vision,
        text_config=_text_config(tokenizer),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def save_adapter(folder, layers="model.text_model.layers"):
    """LoRA on the values, so that it changes the KV."""
    import safetensors.torch
    import torch

    torch.manual_seed(1)
    weights = {
        f"base_model.model.{layers}.{n}.self_attn.v_proj.lora_{side}.weight": torch.randn(shape) / 4
        for n in range(2)
        for side, shape in (("A", (8, _HIDDEN)), ("B", (_HIDDEN, 8)))
    }
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def png(seed, side=56):
    """Noise, in base64. It does not compress: a side of 1,650 makes over 10 MiB."""
    from PIL import Image

    data = io.BytesIO()
    pixels = random.Random(seed).randbytes(3 * side * side)
    Image.frombytes("RGB", (side, side), pixels).save(data, "PNG")
    return base64.b64encode(data.getvalue()).decode()
