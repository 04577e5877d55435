"""vllm.grpc.engine.VllmEngine, through the stubs that routers use."""

import grpc
import pytest

pytest.importorskip("smg_grpc_proto")

from smg_grpc_proto import vllm_engine_pb2 as wire  # noqa: E402
from smg_grpc_proto import vllm_engine_pb2_grpc  # noqa: E402


@pytest.fixture
def engine(tiny_server):
    return vllm_engine_pb2_grpc.VllmEngineStub(tiny_server.channel)


def test_a_stream_of_tokens_matches_transformers(engine, expected):
    case = expected["greedy"][2]
    sampling = {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 1}
    *parts, last = engine.Generate(
        wire.GenerateRequest(tokenized={"input_ids": case["prompt_ids"]}, sampling_params=sampling, stream=True)
    )
    chunks = [part.chunk for part in parts]
    assert [token for chunk in chunks for token in chunk.token_ids] == case["token_ids"][:16]
    assert sum(chunk.completion_tokens for chunk in chunks) == 16
    logprobs = [value for chunk in chunks for value in chunk.output_logprobs.token_logprobs]
    assert logprobs == pytest.approx(case["logprobs"][:16], abs=1e-3)
    assert len(chunks[0].output_logprobs.top_logprobs[0].token_ids) == 2
    scored = chunks[0].input_logprobs
    assert list(scored.token_ids) == case["prompt_ids"]
    assert [entry.HasField("value") for entry in scored.token_logprobs] == [False] + [True] * (
        len(scored.token_ids) - 1
    )
    assert (last.complete.finish_reason, last.complete.prompt_tokens) == ("length", len(case["prompt_ids"]))


def test_without_streaming_each_choice_comes_whole(engine, expected):
    case = expected["greedy"][0]
    stop = case["token_ids"][5]
    tokens = case["token_ids"][: case["token_ids"].index(stop) + 1]
    # Routers send a max_tokens that the context may not hold.
    sampling = {"temperature": 0, "n": 2, "stop_token_ids": [stop], "max_tokens": 100_000}
    replies = [r.complete for r in engine.Generate(wire.GenerateRequest(text=case["prompt"], sampling_params=sampling))]
    assert [reply.index for reply in replies] == [0, 1]
    for reply in replies:
        assert (list(reply.output_ids), reply.completion_tokens) == (tokens, len(tokens))
        assert (reply.finish_reason, reply.matched_token_id) == ("stop", stop)


def test_absent_settings_are_neutral(engine, tiny_server):
    (reply,) = engine.Generate(wire.GenerateRequest(text="def", sampling_params={"seed": 3, "max_tokens": 16}))
    _, same = tiny_server.post("/v1/completions", {"prompt": "def", "seed": 3, "return_token_ids": True})
    assert list(reply.complete.output_ids) == same["choices"][0]["token_ids"]


def test_abort(engine, tiny_server):
    with tiny_server.paused():
        call = engine.Generate(wire.GenerateRequest(request_id="r", text="def", stream=True))
        tiny_server.wait_for_requests(1)
        assert engine.GetLoads(wire.GetLoadsRequest()).loads[0].num_total_reqs == 1
        engine.Abort(wire.AbortRequest(request_ids=["r"]))
        assert list(call)[-1].complete.finish_reason == "abort"


def test_health_and_info(engine):
    assert engine.HealthCheck(wire.HealthCheckRequest()).healthy
    model = engine.GetModelInfo(wire.GetModelInfoRequest())
    assert (model.served_model_name, model.max_context_length, model.vocab_size) == ("tiny", 2048, 4099)
    assert model.is_generation and list(model.eos_token_ids) == [4095]
    server = engine.GetServerInfo(wire.GetServerInfoRequest())
    assert server.server_type == "vllm-grpc" and server.block_size > 0 and server.max_num_seqs > 0


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"text": "a", "sampling_params": {"json_schema": "{}"}}, "json_schema"),
        ({"text": "a", "sampling_params": {"choice": {"choices": ["x"]}}}, "choice"),
        ({"text": "a", "mm_inputs": {"mm_hashes": ["x"]}}, "mm_inputs"),
        ({"tokenized": {"input_ids": [2**32 - 1]}}, "input_ids"),
        ({}, "text"),
    ],
)
def test_refusals_name_the_field(engine, fields, name):
    with pytest.raises(grpc.RpcError) as failure:
        list(engine.Generate(wire.GenerateRequest(**fields)))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert failure.value.details().startswith(f"{name}: ")


def test_other_calls_are_unimplemented(engine):
    with pytest.raises(grpc.RpcError) as failure:
        engine.Embed(wire.EmbedRequest())
    assert failure.value.code() == grpc.StatusCode.UNIMPLEMENTED
