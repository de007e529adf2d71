"""Reads and writes .safetensors with NumPy alone. The safetensors package has no bf16 without PyTorch."""

import json
import struct

import numpy as np

STORAGE = {"bool": "?", "u8": "u1", "i8": "i1", "i16": "<i2", "i32": "<i4", "i64": "<i8"}
STORAGE |= {"f16": "<f2", "bf16": "<u2", "f32": "<f4", "f64": "<f8"}


def save(path, tensors):
    """`tensors` maps a name to an element type and an array that the type holds exactly."""
    header, data = {}, bytearray()
    for name, (dtype, array) in tensors.items():
        stored = np.asarray(array, "<f4").view("<u4") >> 16 if dtype == "bf16" else array
        start = len(data)
        data += np.asarray(stored).astype(STORAGE[dtype]).tobytes()
        header[name] = {"dtype": dtype.upper(), "shape": np.shape(array), "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def load(path):
    contents = path.read_bytes()
    (length,) = struct.unpack_from("<Q", contents)
    header, data = json.loads(contents[8 : 8 + length]), contents[8 + length :]
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        array = np.frombuffer(data[slice(*entry["data_offsets"])], STORAGE[entry["dtype"].lower()])
        if entry["dtype"] == "BF16":
            array = (array.astype("<u4") << 16).view("<f4")
        tensors[name] = array.reshape(entry["shape"])
    return tensors
