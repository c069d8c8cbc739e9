"""Requests that use every key, and JSON with odd values in it, for the fuzz tests."""

import copy
import json

MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"
PIXEL = "R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="
TOOL = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": PIXEL}}]},
    {"role": "assistant", "content": "b", "tool_calls": [TOOL]},
]
SAMPLING = {"n": 2, "ignore_eos": True, "stop": "x", "regex": "a"}
OPENAI = {"model": MODEL, "max_tokens": 3, "min_tokens": 0, "priority": 0, "cache_salt": "s", "lora_path": "a"}
OPENAI |= SAMPLING | {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
OPENAI |= {"truncate_prompt_tokens": 99, "response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}
CHAT = {"messages": MESSAGES, "tools": [TOOL], "continue_final_message": False, "chat_template_kwargs": {"tools": None}}
GENERATE = {"sampling_params": SAMPLING | {"max_new_tokens": 3}, "stream": True, "rid": "r", "lora_path": "a"}
GENERATE |= {"image_data": PIXEL, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
GENERATE |= {"return_text_in_logprobs": True, "extra_key": "k"}
REQUESTS = [
    ("/v1/completions", OPENAI | {"prompt": ["a", "b"], "echo": True}),
    ("/v1/completions", {"prompt": [1, 2], "echo": True, "max_tokens": 2, "structured_outputs": {"regex": "a"}}),
    ("/v1/chat/completions", OPENAI | CHAT | {"tool_choice": TOOL}),
    ("/v1/chat/completions", CHAT | {"max_tokens": 2, "return_meta_info": True, "n": 1}),
    ("/tokenize", CHAT | {"return_token_strs": True}),
    ("/tokenize", {"prompt": "a", "return_token_strs": True}),
    ("/detokenize", {"tokens": [1, 2]}),
    ("/generate", GENERATE | {"text": ["a <image>", "b"]}),
    ("/generate", GENERATE | {"input_ids": [1, 2], "stream": False}),
]
ODD = [None, True, 0, -1, 1, 2**31, 2**62, -(2**70), 10**30, 1e308, 0.5, "", "\0", "%d", "data:", "é=", "\ud800"]
ODD += [[], [[]], [None], [""], [0], [-1], [2**31], [[1], []], ["a", "a"], {}, {"": {}}, {"type": []}, "required"]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(draws, body):
    """A copy with one or two odd values."""
    body = json.loads(json.dumps(body))
    for _ in range(draws.randint(1, 2)):
        holder, key = draws.choice(list(places(body)))
        holder[key] = copy.deepcopy(draws.choice(ODD))
    return body
