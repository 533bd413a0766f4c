"""The targets for other formats. An input is a whole file."""

import ast
import io
import json
import struct
import zipfile
from pathlib import Path
from typing import Any

import cbor2
import erlang
import msgpack
import numpy as np

import nestsave
from nestsave.opening import opened
from nestsave.store import identify
from tools.fuzz.target import Target, command

_SAMPLES = Path(__file__).parents[2] / "tests/formats/samples"
_W = np.arange(6, dtype="<f4").reshape(2, 3)


class Foreign(Target):
    format: str

    def run(self, data: bytes) -> bool:
        if identify.foreign_format(data[: identify.SNIFFED_BYTES]) not in (self.format, None):
            return False  # it might reach libhdf5 or torch, which are not ours to fuzz
        source, result = self.folder / "input", self.folder / "result.nest"
        source.write_bytes(data)
        try:
            with opened(source):
                pass
        except nestsave.NestsaveError:
            return False
        command("inspect", source)
        try:
            nestsave.convert(source, result, nest=bool(len(data) % 2), durable=False, threads=1)
        except nestsave.NestsaveError:
            return False
        nestsave.load(result, to="numpy", threads=1)  # what was written must not be refused
        return True


class Safetensors(Foreign):
    format = identify.SAFETENSORS

    def seeds(self) -> list[bytes]:
        forms = [("F32", [2, 3], 0, 24), ("BF16", [], 24, 26), ("BOOL", [0, 2], 26, 26), ("F4", [4], 26, 28)]
        entries = [{"dtype": code, "shape": shape, "data_offsets": span} for code, shape, *span in forms]
        header = {"__metadata__": {"format": "pt"}, **dict(zip(["h.0.w", "h.1", "e"], entries))}
        return [self.encode([header, bytes(26)]), self.encode([header | {"q": entries[3]}, bytes(28)])]

    def decode(self, data: bytes) -> Any:
        end = 8 + int.from_bytes(data[:8], "little")
        return [json.loads(data[8:end]), data[end:]]

    def encode(self, value: Any) -> bytes:
        return struct.pack("<Q", len(header := json.dumps(value[0]).encode())) + header + value[1]


class SafetensorsIndex(Foreign):
    format = identify.SAFETENSORS

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        for name, seed in zip("ab", Safetensors(folder).seeds()):
            (folder / f"{name}.safetensors").write_bytes(seed)

    def seeds(self) -> list[bytes]:
        maps = [dict.fromkeys(["h.0.w", "h.1", "e"], "a.safetensors"), {"e": "a.safetensors", "q": "b.safetensors"}]
        return [self.encode({"metadata": {"total_size": 26, "by": ["me"]}, "weight_map": each}) for each in maps]

    def decode(self, data: bytes) -> Any:
        return json.loads(data)

    def encode(self, value: Any) -> bytes:
        return json.dumps(value).encode()


class Npz(Foreign):
    """Members are packed anew, so that their checksums are right."""

    format = identify.NPZ

    def seeds(self) -> list[bytes]:
        arrays = [_W, _W.T, np.zeros(2, "u1,(2,)>f4"), np.array("text"), np.empty((0, 3)), np.zeros(1, "M8[s]")]
        members = [
            [f"a.{at}.npy", 1 + at % 3, np.lib.format.header_data_from_array_1_0(array), array.tobytes("A")]
            for at, array in enumerate(arrays)
        ]
        methods = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED] * 2
        return [
            self.encode([[method, *member] for member in members[at : at + 3]]) for at, method in enumerate(methods)
        ]

    def decode(self, data: bytes) -> Any:
        members = []
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in archive.infolist():
                npy = archive.read(member)
                header, _, rest = npy[10 if npy[6] == 1 else 12 :].partition(b"\n")
                members.append([member.compress_type, member.filename, npy[6], ast.literal_eval(header.decode()), rest])
        return members

    def encode(self, value: Any) -> bytes:
        with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
            for method, name, version, facts, data in value:
                length = struct.pack("<H" if version == 1 else "<I", len(header := f"{facts}\n".encode()))
                archive.writestr(zipfile.ZipInfo(name), b"\x93NUMPY%c\0" % version + length + header + data, method)
        return out.getvalue()


class MessagePack(Foreign):
    """A tuple of a code and a value stands for an extension."""

    def decode(self, data: bytes) -> Any:
        return msgpack.unpackb(data, strict_map_key=False, ext_hook=lambda code, inner: (code, self.decode(inner)))

    def encode(self, value: Any) -> bytes:
        return msgpack.packb(
            value, strict_types=True, default=lambda pair: msgpack.ExtType(pair[0], self.encode(pair[1]))
        )


class Flax(MessagePack):
    format = identify.FLAX

    def seeds(self) -> list[bytes]:
        array, vector = ((1, [shape, "float32", _W.tobytes()]) for shape in ([2, 3], [6]))
        chunked = {"__msgpack_chunked_array__": True, "shape": {"0": 4, "1": 3}, "chunks": {"0": vector, "1": vector}}
        values = {"z": (2, [1.0, 2.0]), "n": (3, [[], "bfloat16", b"ab"]), "list": [b"x", [1, 2.5], None, "text"]}
        return list(map(self.encode, [{"params": {"kernel": array}}, {"big": chunked}, values, array]))


class BurnRecord(MessagePack):
    format = identify.BURN_MPK

    def seeds(self) -> list[bytes]:
        tensors = [
            {"bytes": _W.tobytes(), "shape": [2, 3], "dtype": "F32"},
            {"bytes": [1, 0], "shape": [2], "dtype": {"Bool": "Native"}},
            {"value": [0.5, 1.5], "shape": [2]},
            {"value": [1, 2], "shape": [2, 1]},
        ]
        item = {"layers": [{"id": "x", "param": tensor} for tensor in tensors], "act": None}
        settings = ({"float": name, "int": "i32", "version": "0"} for name in ("f32", "half::binary16::f16"))
        return [self.encode({"metadata": each, "item": item}) for each in settings]


class BurnPack(Foreign):
    format = identify.BURN_BPK

    def seeds(self) -> list[bytes]:
        forms = {"a.0": ("F32", [3], 0, 12), "a.1": ({"Bool": "U8"}, [0], 12, 12), "b": ("BF16", [2, 3], 12, 24)}
        tensors = {
            k: {"dtype": code, "shape": shape, "data_offsets": span} for k, (code, shape, *span) in forms.items()
        }
        return [self.encode({"tensors": tensors, "scalars": {"step": 3}, "metadata": {"by": "me"}})]

    def decode(self, data: bytes) -> Any:
        return cbor2.loads(data[10 : 10 + int.from_bytes(data[6:10], "little")])

    def encode(self, value: Any) -> bytes:
        start = struct.pack("<4sHI", b"NRUB", 1, len(header := cbor2.dumps(value))) + header
        return start + bytes(-len(start) % 256) + _W.tobytes()


class Nx(Foreign):
    format = identify.NX

    def seeds(self) -> list[bytes]:
        atom = erlang.OtpErlangAtom
        tensor = atom("tensor"), (2, 3), (atom("f"), 32), [atom("nil")] * 2, erlang.OtpErlangBinary(_W.tobytes())
        old = self.encode([b"", (1, atom("big"), (atom("Elixir.Nx.Container.Tuple"), [(0, tensor)], atom("ok"))), b""])
        return [old, *(path.read_bytes() for path in sorted(_SAMPLES.glob("*.nx")))]

    def decode(self, data: bytes) -> Any:
        if not data.startswith(b"nx"):
            return [b"", erlang.binary_to_term(data), b""]
        end = 12 + int.from_bytes(data[4:12], "big")
        return [data[:4], erlang.binary_to_term(data[12:end]), data[end:]]

    def encode(self, value: Any) -> bytes:
        prefix, term = value[0], erlang.term_to_binary(value[1])
        return prefix + struct.pack(">Q", len(term)) + term + value[2] if prefix else term


class Jld2(Foreign):
    format = identify.JLD2

    def seeds(self) -> list[bytes]:
        return [(_SAMPLES / f"{name}.jld2").read_bytes() for name in ("deflate", "shuffle_zstd", "lux", "kinds")]
