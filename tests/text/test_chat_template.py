"""Holds chat rendering to transformers' apply_chat_template."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from text_corpus import PROSE
from text_driver import TINY, Driver
from transformers import AutoTokenizer

TEMPLATES = {path.stem: path.read_text() for path in sorted((Path(__file__).parent / "templates").glob("*.jinja"))}
PARAMETERS = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["°C", "°F"], "description": "The scale's <name>."},
        "city": {"type": "string", "description": 'Such as "Zürich".'},
        "days": {"type": "array", "items": {"type": "number", "minimum": 0.5}, "description": "Days ahead."},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}
    for name in ("weather", "tides")
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, **arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "weather", "arguments": arguments}}


QUESTION = [say("user", PROSE[0])]
DIALOGUE = [
    say("system", " Be brief.\n"),
    say("user", "\n".join(PROSE)),
    say("assistant", "<think>\nHm.\n</think>\n\nYes. "),
    say("user", "{{ 7 * 7 }} {% raw %}"),
]
ONE_CALL = [
    *QUESTION,
    say("assistant", "", tool_calls=[call(1, city="東京", days=[1, 2.0, 1e-7], exact=True, note=None)]),
    say("tool", '{"sky": "clear"}', tool_call_id="call00001", name="weather"),
]
TWO_CALLS = [
    *DIALOGUE,
    say("assistant", "Looking.", reasoning_content="\nTwo cities.\n", tool_calls=[call(1, city="O'Fallon"), call(2)]),
    say("tool", "rain", tool_call_id="call00001"),
    say("tool", "snow", tool_call_id="call00002"),
    say("assistant", "Wet."),
]
CASES: list[dict] = [
    {"messages": QUESTION, "add_generation_prompt": True},
    {"messages": QUESTION, "add_generation_prompt": True, "kwargs": {"enable_thinking": False}},
    {"messages": DIALOGUE, "add_generation_prompt": True},
    {"messages": DIALOGUE[:3]},
    {"messages": DIALOGUE, "tools": TOOLS, "add_generation_prompt": True},
    {"messages": ONE_CALL, "tools": TOOLS, "add_generation_prompt": True},
    {"messages": TWO_CALLS, "tools": TOOLS},
    {"messages": [*QUESTION, say("assistant", "The answer is ")], "continue_final_message": True},
]


def as_sent_by_a_client(case):
    """Arguments travel as JSON text, and absent fields as null."""
    case = copy.deepcopy(case)
    for message in case["messages"]:
        message["content"] = message["content"] or None
        for tool_call in message.setdefault("tool_calls", None) or []:
            tool_call["function"]["arguments"] = json.dumps(tool_call["function"]["arguments"])
    return case


def render_with_transformers(tokenizer, messages, kwargs=None, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, **options, **kwargs or {})


def assert_same_prompts(folder):
    reference = AutoTokenizer.from_pretrained(folder)
    with Driver() as quire:
        quire("load", folder=str(folder))
        for case in CASES:
            assert quire("chat", **as_sent_by_a_client(case)) == render_with_transformers(reference, **case)


def write_model(folder, **config):
    shutil.copy(TINY / "tokenizer.json", folder)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_tiny_model():
    assert_same_prompts(TINY)


@pytest.mark.parametrize("name", TEMPLATES)
def test_inline_template(name, tmp_path):
    write_model(tmp_path, chat_template=TEMPLATES[name], bos_token={"__type": "AddedToken", "content": "<|mask|>"})
    assert_same_prompts(tmp_path)


def test_template_file_wins_even_with_windows_line_endings(tmp_path):
    write_model(tmp_path, chat_template="unused")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATES["parts"], newline="\r\n")
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<|mask|>"}}))
    assert_same_prompts(tmp_path)


def test_tools_select_the_listed_tool_template(tmp_path):
    listed = [
        {"name": "default", "template": TEMPLATES["parts"]},
        {"name": "tool_use", "template": TEMPLATES["tagged"]},
    ]
    write_model(tmp_path, chat_template=listed)
    assert_same_prompts(tmp_path)


def test_tools_select_the_additional_template_file(tmp_path):
    write_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATES["parts"])
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATES["tagged"])
    assert_same_prompts(tmp_path)
