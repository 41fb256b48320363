"""A tiny mixture of experts with random weights. Only such a model has a port for each rank."""

import torch
import transformers

from tests.support.engines import MODEL


def save_moe_model(folder, seed=0, context=4096):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=context,
        hidden_size=64,
        intermediate_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.2,  # attention is then sharp, and wrong KV shows in the answer
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
