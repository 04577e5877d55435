"""Streams a chat reply from Quire over gRPC.

pip install grpcio grpcio-tools
python examples/grpc_client.py localhost:50051 "Why is the sky blue?"
"""

import sys
from pathlib import Path

import grpc

# Compiles the proto on import. A real project would run protoc in its build.
sys.path.append(str(Path(__file__).resolve().parents[1] / "proto"))
messages, services = grpc.protos_and_services("quire/v1/inference.proto")


def main(address: str, question: str) -> None:
    request = messages.GenerateRequest(
        chat={"messages": [{"role": "user", "content": question}]},
        sampling={"temperature": 0},
        stopping={"max_tokens": 100},
    )
    with grpc.insecure_channel(address) as channel:
        for response in services.InferenceStub(channel).Generate(request):
            print(response.text, end="", flush=True)
    print(f"\n[{response.usage.completion_tokens} tokens]")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
