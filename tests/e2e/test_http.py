"""The HTTP server's other routes, its wire format and its answers to bad input."""

import contextlib
import http.client
import json
import socket

import pytest
from server import PATIENCE

BODY = json.dumps({"prompt": "def", "max_tokens": 3, "ignore_eos": True, "stream": True}).encode()
MESSAGES = [{"role": "user", "content": "a"}]


def exchange(server, data):
    """Sends bytes, and returns all that comes back before the server closes."""
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def test_small_routes(tiny_server):
    assert tiny_server.get("/health") == tiny_server.get("/health_generate?probe=1") == (200, "")
    assert tiny_server.get("/version")[1]["version"].count(".") == 2
    info = tiny_server.get("/tokenizer_info")[1]
    assert info["eos_token"] == "<|endoftext|>" and "<|im_start|>" in info["chat_template"]


def test_tokenize_and_detokenize(tiny_server):
    text = 'a "quoted"\\\x00\t\u2028 naïve 😀'
    _, reply = tiny_server.post("/tokenize", {"prompt": text, "return_token_strs": True})
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert reply["max_model_len"] == 2048
    assert tiny_server.post("/detokenize", {"tokens": reply["tokens"]}) == (200, {"prompt": text})


def test_the_tail_of_a_stream(tiny_server):
    asked = json.loads(BODY) | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    response, text = tiny_server.request("POST", "/v1/completions", asked, {"X-Request-Id": "abc"})
    assert response.getheader("Content-Type").startswith("text/event-stream")
    assert response.getheader("X-Request-Id") == "abc"
    *events, done, nothing = text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert all(chunk["id"] == "cmpl-abc" and chunk["usage"]["completion_tokens"] > 0 for chunk in chunks)
    assert chunks[-2]["choices"][0]["finish_reason"] == "length"
    assert chunks[-1]["choices"] == [] and chunks[-1]["usage"]["completion_tokens"] == 3


def chunks_of(stream):
    return [json.loads(event.removeprefix("data: ")) for event in stream.split("\n\n")[:-2]]


def test_continuous_usage_is_each_choices_own(tiny_server):
    prompts = [[1, 2], [3, 4, 5]]
    asked = json.loads(BODY) | {"prompt": prompts, "n": 2, "return_token_ids": True}
    asked["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = chunks_of(tiny_server.post("/v1/completions", asked)[1])
    counts = [0] * 4
    for chunk in chunks:
        index = chunk["choices"][0]["index"]
        counts[index] += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["prompt_tokens"] == len(prompts[index // 2])
        assert chunk["usage"]["completion_tokens"] == counts[index]
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (5, 12)


def test_a_large_reply_is_written_in_parts(tiny_server):
    asked = {"prompt": list(range(300, 400)), "n": 30, "echo": True, "logprobs": 20, "max_tokens": 0}
    response, reply = tiny_server.request("POST", "/v1/completions", asked)
    assert response.getheader("Transfer-Encoding") == "chunked" and reply["usage"]["prompt_tokens"] == 100
    assert [choice["index"] for choice in reply["choices"]] == list(range(30))
    chunks = chunks_of(tiny_server.post("/v1/completions", asked | {"stream": True})[1])
    assert sorted(chunk["choices"][0]["index"] for chunk in chunks) == list(range(30))
    assert tiny_server.request("POST", "/v1/completions", asked | {"n": 1})[0].getheader("Content-Length")


def test_a_default_max_tokens_shrinks_to_the_limit_on_logprobs(tiny_server):
    asked = {"messages": MESSAGES, "n": 1024, "logprobs": True, "top_logprobs": 20}
    most = 2**22 // (1024 * 21)
    for field, words in [("max_tokens", f"at most {most} "), ("min_tokens", f"to {most},")]:
        status, reply = tiny_server.post("/v1/chat/completions", asked | {field: most + 1})
        assert (status, reply["error"]["param"]) == (400, field) and words in reply["error"]["message"]
    stops_at_once = {"n": 128, "logit_bias": {"4095": 100}}  # The whole context would pass the limit.
    assert tiny_server.post("/v1/chat/completions", asked | stops_at_once)[0] == 200


def test_a_character_belongs_to_the_token_that_completes_it(tiny_server):
    asked = {"prompt": "a é😀 b", "echo": True, "logprobs": 0, "prompt_logprobs": 0, "max_tokens": 0}
    (choice,) = tiny_server.post("/v1/completions", asked)[1]["choices"]
    tokens = choice["logprobs"]["tokens"]
    assert "".join(tokens) == asked["prompt"] and {"", "é", "😀"} <= set(tokens)
    assert choice["logprobs"]["text_offset"] == [len("".join(tokens[:i])) for i in range(len(tokens))]
    assert [[*top] for top in choice["logprobs"]["top_logprobs"][1:]] == [[token] for token in tokens[1:]]
    assert [entry["decoded_token"] for top in choice["prompt_logprobs"][1:] for entry in top.values()] == tokens[1:]

    # Each choice of a stream carries its own bytes: the penalty forces the lead byte and then the other.
    lead, tail = tiny_server.post("/tokenize", {"prompt": "é"})[1]["tokens"]
    asked = {"messages": MESSAGES, "n": 2, "max_tokens": 2, "logprobs": True, "stream": True, "temperature": 0}
    asked |= {"logit_bias": {lead: 100, tail: 50}, "repetition_penalty": 4}
    choices = [chunk["choices"][0] for chunk in chunks_of(tiny_server.post("/v1/chat/completions", asked)[1])]
    for index in range(2):
        parts = [choice["logprobs"] for choice in choices if choice["index"] == index and choice["logprobs"]]
        assert [entry["token"] for part in parts for entry in part["content"]] == ["", "é"]


def test_null_and_unknown_fields_are_ignored(tiny_server):
    nulls = dict.fromkeys(["stop", "logprobs", "n", "seed", "stream", "stream_options", "response_format", "suffix"])
    assert tiny_server.post("/v1/completions", nulls | {"prompt": "a", "user": "u", "novel": [1]})[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", b"", "body"),
        ("/v1/completions", b'{"prompt": "\xff"}', "body"),
        ("/v1/completions", b'{"prompt": ' + b"[" * 100_000, "body"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": ["a", ""]}, "prompt"),
        ("/v1/completions", {"prompt": "a" * 5_000_000}, "prompt"),
        ("/v1/completions", {"prompt": "a", "top_p": 0, "stream": True}, "top_p"),
        ("/v1/completions", {"prompt": "a", "seed": 2**63}, "seed"),
        ("/v1/chat/completions", {"messages": []}, "messages"),
        ("/v1/chat/completions", {"messages": MESSAGES, "response_format": {"type": "json_object"}}, "response_format"),
        ("/v1/chat/completions", {"messages": MESSAGES, "tool_choice": "required"}, "tool_choice"),
        ("/v1/chat/completions", {"messages": MESSAGES, "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        ("/v1/chat/completions", {"messages": MESSAGES, "tools": [{"function": {"name": "f"}}]}, "tools"),
        ("/v1/completions", {"prompt": [1] * 2000, "n": 1000, "echo": True, "logprobs": 20}, "logprobs"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_field(tiny_server, path, body, param):
    status, reply = tiny_server.post(path, body)
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, 400, param)


def test_unknown_routes_and_methods(tiny_server):
    status, reply = tiny_server.get("/v1/embeddings")
    assert (status, reply["error"]["type"]) == (404, "NotFoundError")
    response, _ = tiny_server.request("GET", "/v1/completions")
    assert (response.status, response.getheader("Allow")) == (405, "POST")


def test_one_connection_serves_many_requests(tiny_server):
    with contextlib.closing(tiny_server.connect()) as connection:
        connection.connect()
        first_socket = connection.sock
        # An iterator is sent as a chunked body.
        for method, path, body, status in [
            ("POST", "/v1/completions", BODY, 200),
            ("POST", "/v1/completions", b"{", 400),
            ("HEAD", "/v1/models", None, 200),
            ("POST", "/v1/completions", iter([BODY[:9], BODY[9:]]), 200),
        ]:
            connection.request(method, path, body)
            response = connection.getresponse()
            response.read()
            assert response.status == status and connection.sock is first_socket


def test_pipelined_requests_are_answered_in_order(tiny_server):
    first = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
    reply = exchange(tiny_server, first + b"GET /version HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert reply.count(b"HTTP/1.1 200") == 2 and reply.index(b"[DONE]") < reply.index(b'"version"')


def test_an_http_1_0_stream_is_not_chunked(tiny_server):
    reply = exchange(tiny_server, b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY))
    assert b"chunked" not in reply and reply.endswith(b"data: [DONE]\n\n")


def test_expect_continue(tiny_server):
    with socket.create_connection(("127.0.0.1", tiny_server.port), PATIENCE) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\n")
        connection.sendall(b"Content-Length: %d\r\n\r\n" % len(BODY))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"POST /tokenize HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"GET /health HTTP/1.1\r\nCookie: " + b"x" * 100_000, 431),
        (b"POST /tokenize HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
    ],
    ids=["garbage", "negative length", "bad chunk", "long header", "long body"],
)
def test_broken_http_gets_a_json_error(tiny_server, data, status):
    head, _, body = exchange(tiny_server, data).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status)
    assert json.loads(body)["error"]["code"] == status
