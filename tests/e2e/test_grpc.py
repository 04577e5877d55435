"""quire.v1.Inference, health and reflection."""

import grpc
import pytest
from server import PATIENCE, health_pb, pb

GREEDY = {"temperature": 0}
LONG = {"max_tokens": 2000, "ignore_eos": True}


def request(**fields):
    return pb.GenerateRequest(**{"text": "def main(", "sampling": GREEDY, "stopping": {"max_tokens": 12}} | fields)


def test_greedy_tokens_and_logprobs_match_transformers(tiny_server, expected):
    case = expected["greedy"][0]
    reply = tiny_server.inference.GenerateUnary(
        request(
            text=case["prompt"],
            stopping={"max_tokens": 24, "ignore_eos": True},
            output={"logprobs": 3, "prompt_token_ids": True},
        )
    )
    (choice,) = reply.choices
    assert list(reply.prompt.token_ids) == case["prompt_ids"]
    assert list(choice.token_ids) == case["token_ids"][:24]
    assert [p.token.logprob for p in choice.logprobs] == pytest.approx(case["logprobs"][:24], abs=1e-3)
    assert all(p.rank == 1 and len(p.top) == 3 and p.top[0] == p.token for p in choice.logprobs)
    assert b"".join(p.token.piece for p in choice.logprobs).decode() == choice.text
    assert choice.finish_reason == pb.FINISH_REASON_LENGTH
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(case["prompt_ids"]), 24)


def test_a_stream_adds_up_to_the_unary_reply(tiny_server):
    asked = request(sampling={"temperature": 1, "seed": 5, "n": 3}, output={"logprobs": 0}, request_id="mine")
    whole = tiny_server.inference.GenerateUnary(asked)
    stream = list(tiny_server.inference.Generate(asked))
    assert stream[0].request_id == whole.request_id == "mine"
    assert stream[-1].usage.completion_tokens == whole.usage.completion_tokens
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert len({choice.text for choice in whole.choices}) > 1
    for choice in whole.choices:
        parts = [part for part in stream if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == list(choice.token_ids)
        assert [entry for part in parts for entry in part.logprobs] == list(choice.logprobs)
        assert [part.finish_reason for part in parts] == [0] * (len(parts) - 1) + [choice.finish_reason]


def test_text_alone_is_a_request(tiny_server):
    call = tiny_server.inference.Generate(pb.GenerateRequest(text="Hello"))
    first = next(call)
    call.cancel()
    assert first.request_id and first.token_ids
    tiny_server.wait_for_requests(0)


def test_stops_are_reported(tiny_server):
    (free,) = tiny_server.inference.GenerateUnary(request()).choices
    stop = free.text[7:10]
    (cut,) = tiny_server.inference.GenerateUnary(request(stopping={"stop_strings": [stop]})).choices
    assert (cut.text, cut.matched_stop.text) == (free.text[: free.text.index(stop)], stop)
    assert cut.finish_reason == pb.FINISH_REASON_STOP
    token = free.token_ids[3]
    (cut,) = tiny_server.inference.GenerateUnary(request(stopping={"stop_token_ids": [token]})).choices
    assert cut.token_ids[-1] == cut.matched_stop.token_id == token


def test_prompt_logprobs_score_forced_tokens(tiny_server, expected):
    case = expected["greedy"][1]
    ids = case["prompt_ids"] + case["token_ids"][:20]
    asked = pb.GenerateRequest(token_ids={"ids": ids}, stopping={"max_tokens": 0}, output={"prompt_logprobs": 1})
    reply = tiny_server.inference.GenerateUnary(asked)
    assert [p.token.id for p in reply.prompt.logprobs] == ids[1:]
    assert [p.token.logprob for p in reply.prompt.logprobs[-20:]] == pytest.approx(case["logprobs"][:20], abs=1e-3)
    assert reply.usage.completion_tokens == 0


def test_cached_tokens_respect_the_salt(tiny_server):
    def cached(salt):
        asked = request(text="import os\n" * 40, cache_salt=salt, stopping={"max_tokens": 1})
        return tiny_server.inference.GenerateUnary(asked).usage.cached_tokens

    assert cached("first") == 0
    assert cached("first") > 0
    assert cached("second") == 0


def test_tokenize_gives_what_generate_runs(tiny_server):
    chat = {"messages": [{"role": "user", "content": "héllo 世界"}]}
    ids = tiny_server.inference.Tokenize(pb.TokenizeRequest(chat=chat)).token_ids
    asked = pb.GenerateRequest(chat=chat, stopping={"max_tokens": 1}, output={"prompt_token_ids": True})
    assert tiny_server.inference.GenerateUnary(asked).prompt.token_ids == ids
    text = tiny_server.inference.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text
    assert text == "<|im_start|>user\nhéllo 世界<|im_end|>\n<|im_start|>assistant\n"


def test_model_info(tiny_server):
    info = tiny_server.inference.GetModelInfo(pb.GetModelInfoRequest())
    assert list(info.served_model_names) == ["tiny", "alias"]
    assert (info.model_type, info.vocab_size, list(info.eos_token_ids)) == ("qwen3", 4099, [4095])
    assert info.limits.max_model_len == 2048
    assert info.capabilities.chat and not info.capabilities.tool_calls


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"text": ""}, "text"),
        ({"text": "a " * 3000}, "text"),
        ({"text": None}, "prompt"),
        ({"text": None, "token_ids": {"ids": [4099]}}, "token_ids"),
        ({"text": None, "chat": {}}, "messages"),
        ({"text": None, "chat": {"template_kwargs_json": "["}}, "chat.template_kwargs_json"),
        ({"sampling": {"temperature": float("nan")}}, "temperature"),
        ({"sampling": {"logit_bias": {1: float("nan")}}}, "logit_bias"),
        ({"sampling": {"n": 0}}, "n"),
        ({"stopping": {"max_tokens": 2048}}, "max_tokens"),
        ({"stopping": {"stop_strings": [""]}}, "stop_strings"),
        ({"output": {"logprobs": 21}}, "logprobs"),
    ],
)
def test_a_bad_request_names_its_field(tiny_server, fields, name):
    for call in (tiny_server.inference.GenerateUnary, lambda asked: list(tiny_server.inference.Generate(asked))):
        with pytest.raises(grpc.RpcError) as failure:
            call(request(**fields))
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert failure.value.details().startswith(f"{name}: ")


def test_an_unknown_model_is_not_found(tiny_server):
    with pytest.raises(grpc.RpcError) as failure:
        tiny_server.inference.GenerateUnary(request(model="other"))
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND


def test_abort_ends_a_request_and_can_be_repeated(tiny_server):
    abort = pb.AbortRequest(request_ids=["doomed", "unknown"])
    with tiny_server.paused():
        call = tiny_server.inference.Generate(request(request_id="doomed", stopping=LONG))
        tiny_server.wait_for_requests(1)
        assert tiny_server.inference.Abort(abort).num_aborted == 1
        assert list(call)[-1].finish_reason == pb.FINISH_REASON_ABORT
        assert tiny_server.inference.Abort(abort).num_aborted == 0


def test_cancelling_frees_a_request(tiny_server):
    with tiny_server.paused():
        asked = request(stopping=LONG)
        calls = [tiny_server.inference.Generate(asked), tiny_server.inference.GenerateUnary.future(asked)]
        tiny_server.wait_for_requests(2)
        for call in calls:
            call.cancel()
        tiny_server.wait_for_requests(0)


def test_a_deadline_frees_a_request(tiny_server):
    with tiny_server.paused():
        with pytest.raises(grpc.RpcError) as failure:
            tiny_server.inference.GenerateUnary(request(stopping=LONG), timeout=0.3)
        assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        tiny_server.wait_for_requests(0)


def test_health(tiny_server):
    serving = health_pb.HealthCheckResponse.SERVING
    for service in ("", "liveness", "quire.v1.Inference"):
        assert tiny_server.health.Check(health_pb.HealthCheckRequest(service=service)).status == serving
    with pytest.raises(grpc.RpcError) as failure:
        tiny_server.health.Check(health_pb.HealthCheckRequest(service="other"))
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND
    watch = tiny_server.health.Watch(health_pb.HealthCheckRequest(), timeout=PATIENCE)
    assert next(watch).status == serving
    watch.cancel()


def test_reflection_describes_every_service(tiny_server):
    reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")
    database = reflection.ProtoReflectionDescriptorDatabase(tiny_server.channel)
    services = set(database.get_services())
    assert {"quire.v1.Inference", "vllm.grpc.engine.VllmEngine", "grpc.health.v1.Health"} <= services
    for service in services:
        assert database.FindFileContainingSymbol(service).service
