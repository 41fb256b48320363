"""Every field of vLLM's requests either carries over to a continuation, or rules one out."""

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from baton_proxy.streams.continuation import _STATEFUL

CARRIED = {
    "they shape the prompt, whose ids are sent": """
        add_generation_prompt add_special_tokens chat_template chat_template_kwargs documents input
        continue_final_message instructions media_io_kwargs messages mm_processor_kwargs prompt
        reasoning reasoning_effort suffix system truncate_prompt_tokens truncation_side""",
    "they act on each token alone": """
        allowed_token_ids ignore_eos logit_bias logprob_token_ids logprobs min_p temperature top_k
        top_p top_logprobs return_tokens_as_token_ids skip_special_tokens stop_token_ids""",
    "the proxy works out what is left": """
        max_completion_tokens max_output_tokens max_tokens min_tokens return_prompt_text
        return_token_ids stream_options""",
    "they matter only beside something that rules a continuation out": """
        include_stop_str_in_output length_penalty max_tool_calls parallel_tool_calls tool_choice
        watermarking""",
    "they have rules of their own": "seed tools vllm_xargs",
    "they do not touch the answer": """
        background cache_salt ec_transfer_params kv_transfer_params metadata model priority
        previous_response_id prompt_cache_key request_id return_assistant_tokens_mask
        return_token_offsets service_tier session_id store stream stream_interval user""",
}


def test_no_field_is_left_out():
    kinds = (AnthropicMessagesRequest, ChatCompletionRequest, CompletionRequest, ResponsesRequest)
    fields = {name for kind in kinds for name in kind.model_fields}
    assert fields - _STATEFUL.keys() == set(" ".join(CARRIED.values()).split())
