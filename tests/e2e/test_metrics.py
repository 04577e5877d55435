"""The series that gateways and dashboards read."""

import re

LABELS = {"model_name": "tiny", "engine": "0"}


def test_counters_follow_the_traffic(tiny_server):
    names = ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_queries_total", "prefix_cache_hits_total"]
    names += ["request_success_total", "time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"]
    names += ["request_queue_time_seconds_count", "inter_token_latency_seconds_count", "request_prompt_tokens_sum"]

    def read():
        return [tiny_server.metric(f"vllm:{name}", **LABELS) for name in names]

    tiny_server.wait_for_requests(0)
    before = read()
    asked = {"prompt": list(range(1000, 1100)), "max_tokens": 5, "ignore_eos": True}
    usages = [tiny_server.post("/v1/completions", asked)[1]["usage"] for _ in range(2)]
    cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    assert [now - then for now, then in zip(read(), before, strict=True)] == [200, 10, 200, cached, 2, 2, 2, 2, 8, 200]
    assert tiny_server.metric("vllm:request_success_total", finished_reason="length") >= 2
    assert tiny_server.metric("quire:steps_total") >= 10


def test_the_longest_choice_is_counted_once_for_a_prompt(tiny_server):
    def read():
        return [tiny_server.metric(f"vllm:request_max_num_generation_tokens_{part}") for part in ("count", "sum")]

    count, total = read()
    asked = {"prompt": "def", "n": 4, "seed": 1, "stop": " ", "return_token_ids": True}
    choices = tiny_server.post("/v1/completions", asked)[1]["choices"]
    assert read() == [count + 1, total + max(len(choice["token_ids"]) for choice in choices)]


def test_gauges_answer_while_a_step_is_stuck(tiny_server):
    with tiny_server.paused():
        connection = tiny_server.connect()
        connection.request("POST", "/v1/completions", '{"prompt": "def"}')
        tiny_server.wait_for(lambda: tiny_server.metric("vllm:num_requests_running", **LABELS) == 1)
        assert 0 < tiny_server.metric("vllm:kv_cache_usage_perc", **LABELS) < 1
    assert connection.getresponse().status == 200
    connection.close()
    tiny_server.wait_for(lambda: tiny_server.metric("vllm:kv_cache_usage_perc") == 0)


def test_the_text_format(tiny_server):
    response, text = tiny_server.request("GET", "/metrics")
    assert response.getheader("Content-Type").startswith("text/plain; version=0.0.4")
    families = re.findall(r"^# TYPE (\S+) (?:counter|gauge|histogram)$", text, re.MULTILINE)
    assert len(families) == len(set(families))
    assert {"vllm:num_preemptions_total", "vllm:spec_decode_num_drafts_total", "quire:step_seconds"} <= set(families)
    for line in text.splitlines():
        assert re.fullmatch(r'# .*|(vllm|quire):\w+\{(\w+="[^"]*",?)+\} [-+.\de]+', line), line
    assert re.search(r'^vllm:cache_config_info\{block_size="\d+".*num_gpu_blocks="\d+".*\} 1', text, re.MULTILINE)
