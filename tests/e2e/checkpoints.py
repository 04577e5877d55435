"""Edits safetensors files with the standard library alone, since NumPy has no bfloat16."""

import json
import struct
from pathlib import Path
from typing import NamedTuple


class Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes

    def take(self, rows: list[int]) -> "Tensor":
        size = len(self.data) // self.shape[0]
        data = b"".join(self.data[row * size : (row + 1) * size] for row in rows)
        return Tensor(self.dtype, [len(rows), *self.shape[1:]], data)


def read_tensors(path: Path) -> dict[str, Tensor]:
    file = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", file)[0]
    header = json.loads(file[8:start])
    header.pop("__metadata__", None)
    body = file[start:]
    return {name: Tensor(e["dtype"], e["shape"], body[slice(*e["data_offsets"])]) for name, e in header.items()}


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + len(tensor.data)]}
        end += len(tensor.data)
    header = json.dumps(entries).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"".join(tensor.data for tensor in tensors.values()))
