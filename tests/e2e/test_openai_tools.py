"""Tool calls, reasoning, template flags and generation defaults, over both protocols.

The tiny model cannot call tools. Here one of its tokens is respelled as a whole reply, and a bias forces it.
"""

import json
import shutil

import pytest
from server import TINY, pb, serve

REPLY = (
    "<think>\nTwo cities.\n</think>\n\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)
BIAS = {4098: 60, 4095: 100}  # With min_tokens of 1: the reply, then the end token.
TEMPLATE = """\
{%- if tools %}Answer with <tool_call></tool_call> after <think></think>: {{ tools | tojson }}{% endif %}
{%- for message in messages %}[{{ message.role }} {{ message.content or "" }}
{%- for call in message.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}]
{%- endfor %}{{ greeting }}/{{ tone }}"""
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
MESSAGES = [{"role": "user", "content": "Weather?"}]
CALLS = [("weather", {"city": "Zürich"}), ("weather", {"city": "Oslo"})]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = shutil.copytree(TINY, tmp_path_factory.mktemp("tools") / "model")
    (model / "tokenizer.json").chmod(0o644)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["added_tokens"][-1] |= {"content": REPLY, "special": False}
    tokenizer["added_tokens"][-2]["content"] = "</think>"  # Special, as in some models.
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "generation_config.json").unlink()
    (model / "generation_config.json").write_text('{"temperature": 5.0, "top_k": 7, "max_new_tokens": 9}')
    flags = ["--device", "cpu", "--served-model-name", "m", "--chat-template", TEMPLATE]
    flags += ["--default-chat-template-kwargs", '{"greeting": "hi", "tone": "dry"}']
    with serve(model, *flags, "--override-generation-config", '{"top_k": 1}') as server:
        yield server


@pytest.fixture(scope="module")
def chat(server):
    with pytest.importorskip("openai").OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        yield client.chat.completions


def forced(**extra):
    return {"model": "m", "messages": MESSAGES, "logit_bias": BIAS, "extra_body": {"min_tokens": 1} | extra}


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def test_calls_and_reasoning_whole_and_streamed(chat):
    with chat.stream(**forced(), tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for reply in (chat.create(**forced(), tools=TOOLS), streamed):
        (choice,) = reply.choices
        assert choice.finish_reason == "tool_calls"
        assert calls_of(choice.message) == CALLS
        assert len({call.id for call in choice.message.tool_calls}) == 2
        assert choice.message.reasoning.strip() == choice.message.reasoning_content.strip() == "Two cities."
        assert not choice.message.content


def test_options_that_limit_parsing(chat):
    for asked in (forced(), forced(tools=TOOLS, tool_choice="none")):
        (choice,) = chat.create(**asked).choices
        assert choice.finish_reason == "stop" and "<tool_call>" in choice.message.content
    (choice,) = chat.create(**forced(tools=TOOLS, parallel_tool_calls=False, include_reasoning=False)).choices
    assert calls_of(choice.message) == CALLS[:1]
    assert "reasoning" not in choice.message.model_dump()


def test_a_marker_that_is_a_special_token_still_counts(server):
    opened = {"messages": MESSAGES, "chat_template_kwargs": {"tone": "<think>"}, "logit_bias": {4097: 100}}
    message = server.post("/v1/chat/completions", opened | {"max_tokens": 2})[1]["choices"][0]["message"]
    assert message["content"] == "</think>"  # The first one ended the reasoning.


def test_a_completion_is_never_parsed(server):
    _, reply = server.post("/v1/completions", {"prompt": "a", "logit_bias": BIAS, "min_tokens": 1})
    assert reply["choices"][0]["text"] == REPLY


def test_calls_and_reasoning_over_grpc(server):
    asked = pb.GenerateRequest(
        chat={"messages": MESSAGES, "tools": [{"name": "weather", "parameters_json": json.dumps(SCHEMA)}]},
        sampling={"logit_bias": BIAS},
        stopping={"min_tokens": 1},
    )
    for parts in (server.inference.GenerateUnary(asked).choices, list(server.inference.Generate(asked))):
        assert [(call.name, json.loads(call.arguments_json)) for p in parts for call in p.tool_calls] == CALLS
        assert "".join(part.reasoning for part in parts).strip() == "Two cities."
        assert parts[-1].finish_reason == pb.FINISH_REASON_TOOL_CALLS


def test_both_protocols_render_a_history_alike(server):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    history: list[dict] = [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    asked = {"messages": history, "tools": TOOLS, "chat_template_kwargs": {"tone": "warm"}}
    tokens = server.post("/tokenize", asked)[1]["tokens"]
    prompt = server.post("/detokenize", {"tokens": tokens})[1]["prompt"]
    assert prompt.endswith(json.dumps(TOOLS) + "[assistant weather(Oslo)][tool rain]hi/warm")
    history[0]["tool_calls"] = [{"id": "1", "name": "weather", "arguments_json": call["arguments"]}]
    tools = [{"name": "weather", "parameters_json": json.dumps(SCHEMA)}]
    proto = pb.TokenizeRequest(chat={"messages": history, "tools": tools, "template_kwargs_json": '{"tone": "warm"}'})
    assert list(server.inference.Tokenize(proto).token_ids) == tokens


@pytest.mark.parametrize("unset", [None, "auto"])
def test_an_unset_template_variable_keeps_its_default(server, unset):
    asked = {"messages": MESSAGES, "chat_template_kwargs": {"greeting": False, "tone": unset}}
    tokens = server.post("/tokenize", asked)[1]["tokens"]
    assert server.post("/detokenize", {"tokens": tokens})[1]["prompt"].endswith("]False/dry")


def test_omitted_settings_come_from_the_generation_config(server):
    def generate(**fields):
        asked = {"prompt": "def main(", "ignore_eos": True, "return_token_ids": True, "seed": 1}
        return server.post("/v1/completions", asked | fields)[1]["choices"][0]["token_ids"]

    greedy = generate(temperature=0, max_tokens=12)
    assert len(greedy) == 12
    assert generate() == generate(top_k=None) == greedy[:9]
    assert generate(top_k=0) == generate(top_k=0, temperature=5) != greedy[:9]
