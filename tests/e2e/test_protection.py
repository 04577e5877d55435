"""The API key, the limits, TLS, and clients that dawdle or vanish."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess

import grpc
import pytest
from server import PATIENCE, QUIRE, TINY, health_pb, make_stub, pb, serve

KEY = {"Authorization": "Bearer second"}
GRPC_KEY = [("authorization", "Bearer first")]
SHORT = {"prompt": "def", "max_tokens": 2}
QUEUE = 4
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def server():
    flags = ["--device", "cpu", "--api-key", "first", "second", "--max-num-seqs", 2, "--max-num-queued-reqs", QUEUE]
    flags += ["--max-request-bytes", 100_000, "--header-timeout", 2, "--allowed-origins", json.dumps([ORIGIN])]
    with serve(TINY, *flags, "--max-num-queued-tokens", 100) as server:
        yield server


def send(server, body):
    connection = server.connect()
    connection.request("POST", "/v1/completions", json.dumps(body), KEY)
    return connection


def code_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as failure:
        list(call(*arguments, **options))
    return failure.value.code()


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer firs"}, {"Authorization": "first"}])
def test_every_route_but_health_and_metrics_needs_the_key(server, headers):
    for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
        status, reply = server.post(path, SHORT, headers)
        assert (status, reply["error"]["type"]) == (401, "AuthenticationError")
    for path in ("/v1/models", "/v1/models/x", "/tokenizer_info", "/version", "/health/../v1/models"):
        assert server.get(path, headers)[0] == 401
    for path in ("/health", "/health_generate", "/ping", "/metrics"):
        assert server.get(path, headers)[0] == 200
    assert server.post("/ping", None, headers) == (200, "")
    assert server.post("/v1/completions", SHORT, KEY)[0] == 200


def test_every_call_but_health_needs_the_key(server):
    vllm = make_stub(server.channel, "vllm.grpc.engine.VllmEngine")
    empty = pb.GetModelInfoRequest()
    for name, call in [*vars(server.inference).items(), *vars(vllm).items()]:
        if name == "HealthCheck":
            assert call(empty).healthy
        else:
            assert code_of(call, empty) == grpc.StatusCode.UNAUTHENTICATED, name
    assert server.health.Check(health_pb.HealthCheckRequest()).status == health_pb.HealthCheckResponse.SERVING
    assert server.inference.GetModelInfo(empty, metadata=GRPC_KEY).limits.max_request_bytes == 100_000
    assert "second" not in server.log.replace("seconds", "")


def test_browsers_are_let_in_from_listed_origins_only(server):
    preflight = {"Origin": ORIGIN, "Access-Control-Request-Headers": "authorization"}
    response, _ = server.request("OPTIONS", "/v1/completions", None, preflight)
    assert (response.status, response.getheader("Access-Control-Allow-Headers")) == (200, "authorization")
    for origin, allowed in [(ORIGIN, ORIGIN), ("https://other.example", None)]:
        response, _ = server.request("GET", "/v1/models", None, KEY | {"Origin": origin})
        assert response.getheader("Access-Control-Allow-Origin") == allowed


def test_a_large_request_is_refused(server):
    status, reply = server.post("/v1/completions", {"prompt": "a" * 8_000_000}, KEY)
    assert status == 413 and "100000" in reply["error"]["message"]
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/tokenize", iter([b" " * 60_000] * 2), KEY)
        assert connection.getresponse().status == 413
    large = pb.GenerateRequest(text="a" * 200_000)
    assert code_of(server.inference.Generate, large, metadata=GRPC_KEY) == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_slow_requests_time_out(server):
    with contextlib.ExitStack() as stack:
        silent, headers, body = (
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE)) for _ in range(3)
        )
        headers.sendall(b"GET /health HTTP/1.1\r\nHost:")
        body.sendall(b"POST /tokenize HTTP/1.1\r\nAuthorization: Bearer first\r\nContent-Length: 9\r\n\r\n{")
        assert server.get("/health")[0] == 200
        assert headers.recv(100).startswith(b"HTTP/1.1 408 ") and body.recv(100).startswith(b"HTTP/1.1 408 ")
        assert silent.recv(100) == b""


def test_a_full_queue_refuses_and_leavers_free_it(server):
    with server.paused():
        # Some hold a slot and the others wait.
        connections = [send(server, SHORT | {"stream": i % 2 == 0}) for i in range(QUEUE)]
        server.wait_for_requests(QUEUE)
        response, reply = server.request("POST", "/v1/completions", SHORT | {"stream": True}, KEY)
        assert (response.status, reply["error"]["code"], response.getheader("Retry-After")) == (503, 503, "1")
        asked = pb.GenerateRequest(text="def")
        assert code_of(server.inference.Generate, asked, metadata=GRPC_KEY) == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert server.get("/health")[0] == 200
        assert server.metric("vllm:admission_rejections_total", reason="max_num_queued_reqs") == 2
        assert server.metric("vllm:admission_rejections_total", reason="max_num_queued_tokens") == 0

        for connection in connections[1:]:
            connection.close()
        server.wait_for_requests(1)
        # A batch that does not fit leaves none of its prompts behind.
        assert server.post("/v1/completions", {"prompt": ["def"] * QUEUE}, KEY)[0] == 503
        server.wait_for_requests(1)
    with contextlib.closing(connections[0]):
        assert connections[0].getresponse().read().endswith(b"data: [DONE]\n\n")


def test_the_queue_counts_choices(server):
    with server.paused():
        leaver = send(server, SHORT | {"n": QUEUE - 1})
        server.wait_for_requests(1)  # The other choices wait for the first to compute the prompt.
        assert server.post("/v1/completions", SHORT | {"n": 2}, KEY)[0] == 503
        leaver.close()
        server.wait_for_requests(0)
    for _ in range(2):
        assert server.post("/v1/completions", SHORT | {"n": QUEUE}, KEY)[0] == 200


def test_what_no_queue_could_hold_is_a_bad_request(server):
    cases: list[tuple[dict, str]] = [
        ({"n": QUEUE + 1}, "n"),
        ({"prompt": ["a"] * (QUEUE + 1)}, "prompt"),
        ({"prompt": ["a", "b"], "n": QUEUE}, "prompt"),
        ({"prompt": [[1] * 60] * 2}, "prompt"),
    ]
    for fields, param in cases:
        status, reply = server.post("/v1/completions", SHORT | fields, KEY)
        assert (status, reply["error"]["param"]) == (400, param)
        assert "--max-num-queued-" in reply["error"]["message"]


def test_a_client_that_stops_reading_harms_no_other_and_loses_nothing(tiny_server):
    asked = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 100, "n": 32, "ignore_eos": True}
    asked |= {"logprobs": True, "top_logprobs": 20, "stream": True}
    with contextlib.closing(tiny_server.connect()) as stalled:
        stalled.sock = socket.socket()
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.sock.connect(("127.0.0.1", tiny_server.port))
        stalled.request("POST", "/v1/chat/completions", json.dumps(asked))
        response = stalled.getresponse()
        assert tiny_server.post("/v1/completions", SHORT)[0] == 200
        tiny_server.wait_for_requests(0)
        events = response.read().decode().split("\n\n")[:-2]
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert sum(len(choice["logprobs"]["content"]) for choice in choices if choice["logprobs"]) == 32 * 100


def test_a_taken_port_is_an_error(server):
    for ports in (["--port", server.port, "--grpc-port", 0], ["--port", 0, "--grpc-port", server.grpc_port]):
        command = [str(word) for word in (QUIRE, "serve", TINY, "--device", "cpu", *ports)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode != 0 and "in use" in result.stderr


def test_shutdown_ends_streams_with_an_error():
    with serve(TINY, "--device", "cpu", "--shutdown-timeout", 0) as server, server.paused():
        watch = server.health.Watch(health_pb.HealthCheckRequest())
        assert next(watch).status == health_pb.HealthCheckResponse.SERVING
        streamed, whole = send(server, SHORT | {"stream": True}), send(server, SHORT)
        call = server.inference.Generate(pb.GenerateRequest(text="def"))
        server.wait_for_requests(3)
        server.process.terminate()
        error, done, _ = streamed.getresponse().read().decode().split("\n\n")
        assert json.loads(error.removeprefix("data: "))["error"]["code"] == 503 and done == "data: [DONE]"
        assert whole.getresponse().status == 503
        assert code_of(lambda: call) == grpc.StatusCode.UNAVAILABLE
        assert next(watch).status == health_pb.HealthCheckResponse.NOT_SERVING
        assert server.process.wait(PATIENCE) == 0


def test_tls_on_both_ports(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with serve(TINY, "--device", "cpu", "--ssl-certfile", certificate, "--ssl-keyfile", key, wait=False) as server:
        with pytest.raises((OSError, http.client.HTTPException)):
            server.get("/health")
        context = ssl.create_default_context(cafile=certificate)
        server.connect = lambda: http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        server.wait_until_ready()
        assert server.post("/v1/completions", SHORT | {"stream": True})[1].endswith("data: [DONE]\n\n")
        credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
        with grpc.secure_channel(server.grpc_address, credentials) as channel:
            assert make_stub(channel, "quire.v1.Inference").Tokenize(pb.TokenizeRequest(text="def")).token_ids
