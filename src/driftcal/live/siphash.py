"""128-bit SipHash-2-4 (Aumasson and Bernstein, 2012) of many short messages in one call.

It is part of the state format. Its key is the one in the algorithm's test vectors.
"""

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel, with_fixed_types
from driftcal.core.types import Ints

Word = np.uint64
Words = tuple[Word, Word, Word, Word]

_KEY = np.frombuffer(bytes(range(16)), "<u8")
_START = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">u8") ^ np.tile(_KEY, 2)


def digests(messages: list[bytes]) -> Ints:
    """The two halves of each message's digest."""
    lengths = np.fromiter(map(len, messages), np.int64, len(messages))
    halves = np.empty((len(messages), 2), np.int64)
    _digest_each(halves, b"".join(messages), lengths)
    return halves


@with_fixed_types
@loop_kernel
def digest_into(halves: Ints, message: bytes) -> None:
    """The same for one message."""
    halves[0, 0], halves[0, 1] = _digest(message, 0, len(message))


@with_fixed_types
@loop_kernel
def _digest_each(halves: Ints, data: bytes, lengths: Ints) -> None:
    start = 0
    for row in range(lengths.size):
        halves[row, 0], halves[row, 1] = _digest(data, start, start + lengths[row])
        start += lengths[row]


@formula
def _digest(data: bytes, start: int, stop: int) -> tuple[np.int64, np.int64]:
    v = _START[0], _START[1] ^ Word(0xEE), _START[2], _START[3]
    for block in range(start, stop + 1, 8):
        word = Word(stop - start) << Word(56) if block + 8 > stop else Word(0)
        for byte in range(min(8, stop - block)):
            word |= Word(data[block + byte]) << Word(8 * byte)
        v = _rounds((v[0], v[1], v[2], v[3] ^ word), 2)
        v = (v[0] ^ word, v[1], v[2], v[3])
    v = _rounds((v[0], v[1], v[2] ^ Word(0xEE), v[3]), 4)
    low = np.int64(v[0] ^ v[1] ^ v[2] ^ v[3])
    v = _rounds((v[0], v[1] ^ Word(0xDD), v[2], v[3]), 4)
    return low, np.int64(v[0] ^ v[1] ^ v[2] ^ v[3])


@formula
def _rounds(v: Words, n: int) -> Words:
    a, b, c, d = v
    for _ in range(n):
        a, c = a + b, c + d
        b, d = _rotated(b, 13) ^ a, _rotated(d, 16) ^ c
        a, c = _rotated(a, 32) + d, c + b
        b, d = _rotated(b, 17) ^ c, _rotated(d, 21) ^ a
        c = _rotated(c, 32)
    return a, b, c, d


@formula
def _rotated(word: Word, bits: int) -> Word:
    return (word << Word(bits)) | (word >> Word(64 - bits))
