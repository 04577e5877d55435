"""The HTTP API, through the real `openai` client."""

import pytest

openai = pytest.importorskip("openai")
# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Write a parser."}]


@pytest.fixture(scope="module")
def client(tiny_server):
    with openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]
    assert client.models.retrieve("alias").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="a/b c"):
        client.models.retrieve("a/b c")


def test_a_batch_matches_transformers(client, expected):
    cases = expected["greedy"][3:6]
    for key in ("prompt", "prompt_ids"):
        reply = client.completions.create(
            model="alias",
            prompt=[case[key] for case in cases],
            n=2,
            temperature=0,
            logprobs=0,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        assert [choice.index for choice in reply.choices] == list(range(6))
        for choice in reply.choices:
            case = cases[choice.index // 2]
            assert (choice.prompt_token_ids, choice.token_ids) == (case["prompt_ids"], case["token_ids"][:16])
            assert choice.logprobs.token_logprobs == pytest.approx(case["logprobs"][:16], abs=1e-3)
            assert choice.finish_reason == "length"
        assert reply.usage.prompt_tokens == sum(len(case["prompt_ids"]) for case in cases)
        assert reply.usage.completion_tokens == 6 * 16


def test_a_completion_stream_adds_up_to_the_whole_reply(client):
    prompts = ["def f(", "class A"]
    asked = {"model": "tiny", "prompt": prompts, "n": 2, "seed": 1, "echo": True, "logprobs": 2}
    asked |= {"stop": ["\n\n"], "max_tokens": 24}
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and all(chunk.usage is None for chunk in chunks)
    assert last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert choice.text.startswith(prompts[choice.index // 2])
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_a_chat_stream_adds_up_to_the_whole_reply(client):
    asked = {"model": "tiny", "messages": MESSAGES, "seed": 2, "max_completion_tokens": 20}
    asked |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        summed = stream.current_completion_snapshot
    assert (whole.object, chunks[0].object) == ("chat.completion", "chat.completion.chunk")
    assert (chunks[0].choices[0].delta.role, chunks[0].choices[0].delta.content) == ("assistant", "")
    for field in ("logprobs", "finish_reason"):
        assert getattr(summed.choices[0], field) == getattr(whole.choices[0], field)
    assert summed.choices[0].message.content == whole.choices[0].message.content
    assert summed.usage.total_tokens == whole.usage.total_tokens
    assert all(len(entry.top_logprobs) == 2 and entry.bytes for entry in whole.choices[0].logprobs.content)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_lm_eval_expects(client, expected, max_tokens):
    case = expected["greedy"][3]
    ids = case["prompt_ids"] + case["token_ids"][:10]
    (choice,) = client.completions.create(
        model="tiny", prompt=[ids], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    ).choices
    scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert len(scores) == len(tops) == len(ids) + max_tokens
    assert scores[0] is None and tops[0] is None
    forced = slice(len(case["prompt_ids"]), len(ids))
    assert scores[forced] == pytest.approx(case["logprobs"][:10], abs=1e-3)
    assert scores[forced] == [max(top.values()) for top in tops[forced]]
    assert "".join(choice.logprobs.tokens) == choice.text
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_prompt_logprobs(client):
    reply = client.chat.completions.create(
        model="tiny", messages=MESSAGES, max_tokens=1, extra_body={"prompt_logprobs": 2, "return_token_ids": True}
    )
    assert reply.prompt_logprobs[0] is None
    for token, entries in zip(reply.prompt_token_ids[1:], reply.prompt_logprobs[1:], strict=True):
        assert str(token) in entries
        assert {1, 2} <= {entry["rank"] for entry in entries.values()}


def test_min_tokens_holds_off_the_end_token(client):
    asked = {"model": "tiny", "prompt": "def", "temperature": 0, "logit_bias": {"4095": 100}}
    at_once = client.completions.create(**asked)
    assert (at_once.choices[0].text, at_once.choices[0].finish_reason) == ("", "stop")
    assert client.completions.create(**asked, extra_body={"min_tokens": 5}).usage.completion_tokens == 6
    shown = client.completions.create(**asked, extra_body={"ignore_eos": True, "skip_special_tokens": False})
    assert shown.choices[0].text == "<|endoftext|>" * 16


def test_output_that_is_not_utf8_is_repaired(client, tiny_server):
    lead_byte = tiny_server.post("/tokenize", {"prompt": "😀"})[1]["tokens"][0]
    asked = {"model": "tiny", "prompt": "x", "logit_bias": {lead_byte: 100}, "max_tokens": 3, "logprobs": 1}
    assert client.completions.create(**asked).choices[0].text == "\ufffd" * 3
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True)) == "\ufffd" * 3


def test_a_chat_may_fill_the_context(client):
    reply = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": [{"type": "text", "text": "a b " * 3000}]}],
        extra_body={"truncate_prompt_tokens": 2044, "ignore_eos": True},
    )
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (2044, 2048)
    assert reply.choices[0].finish_reason == "length"


def test_errors_reach_the_client(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as failure:
        client.chat.completions.create(model="tiny", messages=MESSAGES, max_completion_tokens=2048, stream=True)
    assert failure.value.param == "max_completion_tokens" and failure.value.request_id
    with pytest.raises(openai.NotFoundError) as failure:
        client.completions.create(model="other", prompt="a")
    assert failure.value.param == "model"
