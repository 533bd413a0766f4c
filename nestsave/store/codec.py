"""Compress one block with HDF5's shuffle and zstd filters, and undo that."""

import threading
from typing import NamedTuple

import numpy as np
import zstandard

from nestsave.store.index import RAW, SHUFFLED_WIDTHS, ZSTD, Block
from nestsave.store.workers import Scratch
from nestsave.tensors.dtypes import Array

LEVELS = range(1, 23)
# Trained weights stay above this ratio. Data that falls below it has structure that a matcher may find.
_WEIGHTS_RATIO = 0.6


class Encoded(NamedTuple):
    data: bytes
    codec: int
    shuffle: int


class Encoder:
    """For one thread. It chooses a block's recipe from its bytes alone, so threads cannot change the result."""

    def __init__(self, level: int | None) -> None:
        parameters = zstandard.ZstdCompressionParameters
        self._thorough = level is not None
        self._scratch = Scratch()
        self._matcher = zstandard.ZstdCompressor(level=level or 1)
        # On weights a matcher only hurts. The smallest table all but turns it off, and leaves the entropy coder.
        self._entropy = zstandard.ZstdCompressor(
            compression_params=parameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17)
        )
        # Level 1's matcher without its entropy coder: it finds the same repeats in a tenth of the time.
        self._probe = zstandard.ZstdCompressor(compression_params=parameters(compression_level=1, target_length=1))

    def encode(self, raw: Array, itemsize: int) -> Encoded:
        width = itemsize if itemsize in SHUFFLED_WIDTHS else 0
        planes = _shuffle(raw, width, self._scratch.take("planes", len(raw))) if width else raw[None]
        found = [Encoded(_compress_planes(self._entropy, planes), ZSTD, width)]
        if (
            self._thorough
            or len(found[0].data) < _WEIGHTS_RATIO * len(raw)
            or len(self._probe.compress(raw.data)) < 0.98 * len(raw)
        ):
            found.append(Encoded(self._matcher.compress(raw.data), ZSTD, 0))
            if width:
                found.append(Encoded(_compress_planes(self._matcher, planes), ZSTD, width))
        best = min(found, key=lambda encoded: len(encoded.data))
        return best if len(best.data) < len(raw) else Encoded(raw.tobytes(), RAW, 0)


def _compress_planes(compressor: zstandard.ZstdCompressor, planes: Array) -> bytes:
    """One frame, in which no zstd block (and so no Huffman table) spans two planes."""
    stream = compressor.compressobj(size=planes.size)
    parts = []
    for plane in planes[:-1]:
        parts += [stream.compress(plane), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*parts, stream.compress(planes[-1]), stream.flush()])


def _shuffle(raw: Array, width: int, out: Array) -> Array:
    planes = out.reshape(width, -1)
    if width > 8:
        planes[:] = raw.reshape(-1, width).T
        return planes
    # A narrowing cast of words that start at each byte is vectorised, and five times as fast as a strided copy.
    for byte, plane in enumerate(planes):
        np.copyto(plane[:-1], raw[byte : len(raw) - width + byte].view(f"<u{width}"), "unsafe")
    planes[:, -1] = raw[-width:]
    return planes


def _interleave(low: Array, high: Array, out: Array) -> Array:
    """Make words of twice the width in the bytes of `out`, with two vectorised passes."""
    half = low.itemsize
    words = out.view(f"<u{2 * half}")
    np.copyto(out[half:-half].view(words.dtype), high[:-1])
    out[:half] = 0
    out[-half:] = high[-1:].view(np.uint8)
    return np.bitwise_or(words, low, out=words)


def _unshuffle(data: Array, width: int, out: Array, spare: Array) -> None:
    """Overwrites `data` and `spare`."""
    if width > 8:
        out.reshape(-1, width)[:] = data.reshape(width, -1).T
        return
    planes = list(data.reshape(width, -1))
    while len(planes) > 2:
        targets = spare.reshape(len(planes) // 2, -1)
        planes = list(map(_interleave, planes[::2], planes[1::2], targets))
        data, spare = spare, data
    _interleave(planes[0], planes[1], out)


class _Decoder(threading.local):
    def __init__(self) -> None:
        self.zstd = zstandard.ZstdDecompressor()


_DECODER = _Decoder()


def _ends(frame: memoryview) -> bool:
    """Whether a frame ends where these bytes do. A streaming decoder does not tell."""
    at = zstandard.frame_header_size(frame)
    while at + 3 <= len(frame):
        header = frame[at] | frame[at + 1] << 8 | frame[at + 2] << 16
        at += 4 if header & 6 == 2 else 3 + (header >> 3)  # a run-length block has one byte
        if header & 1:
            return at + (frame[4] & 4) == len(frame)  # that flag of the frame's header adds 4 bytes
    return False


def decode(block: Block, stored: Array, out: Array, scratch: Scratch) -> bool:
    """Fill `out`, which has the block's length. False if the stored bytes are not a frame of the declared size."""
    if block.codec == RAW:
        out[:] = stored[: block.length]
        return True
    whole = out if block.padded == block.length else scratch.take("padded", block.padded)
    target = scratch.take("planes", block.padded) if block.shuffle else whole
    try:
        if zstandard.frame_content_size(stored.data) != block.padded or not _ends(stored.data):
            return False
        if _DECODER.zstd.stream_reader(stored.data, read_size=block.stored).readinto(target.data) != block.padded:
            return False
    except zstandard.ZstdError:
        return False
    if block.shuffle:
        _unshuffle(target, block.shuffle, whole, scratch.take("spare", block.padded))
    if whole is not out:
        out[:] = whole[: block.length]
    return True
