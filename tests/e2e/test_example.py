"""The example client works as its docstring says."""

import subprocess
import sys

import pytest
from server import PATIENCE, ROOT, pb


def test_the_example_streams_the_reply(tiny_server, tmp_path):
    pytest.importorskip("grpc_tools")
    command = [sys.executable, ROOT / "examples" / "grpc_client.py", tiny_server.grpc_address, "Hello"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=PATIENCE)
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    asked = pb.GenerateRequest(chat=chat, sampling={"temperature": 0}, stopping={"max_tokens": 100})
    reply = tiny_server.inference.GenerateUnary(asked)
    assert printed == f"{reply.choices[0].text}\n[{reply.usage.completion_tokens} tokens]\n"
