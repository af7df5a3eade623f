"""128-bit SipHash-2-4 (Aumasson and Bernstein, 2012) of many short messages in one call.

It is part of the state format. Its key is the one in the algorithm's test vectors.
"""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.types import Ints

Word = np.uint64
Words = tuple[Word, Word, Word, Word]

_KEY = np.frombuffer(bytes(range(16)), "<u8")
_START = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">u8") ^ np.tile(_KEY, 2)


def digests(messages: list[bytes]) -> Ints:
    """The two halves of each message's digest."""
    lengths = np.fromiter(map(len, messages), np.int64, len(messages))
    halves = np.empty((len(messages), 2), np.int64)
    _digest_each(halves, np.frombuffer(b"".join(messages), np.uint8), lengths)
    return halves


@loop_kernel
def _digest_each(halves: Ints, data: NDArray[np.uint8], lengths: Ints) -> None:
    start = 0
    for row in range(lengths.size):
        v, stop = (_START[0], _START[1] ^ Word(0xEE), _START[2], _START[3]), start + lengths[row]
        for block in range(start, stop + 1, 8):
            word = Word(lengths[row]) << Word(56) if block + 8 > stop else Word(0)
            for byte in range(min(8, stop - block)):
                word |= Word(data[block + byte]) << Word(8 * byte)
            v = _rounds((v[0], v[1], v[2], v[3] ^ word), 2)
            v = (v[0] ^ word, v[1], v[2], v[3])
        v = _rounds((v[0], v[1], v[2] ^ Word(0xEE), v[3]), 4)
        halves[row, 0] = np.int64(v[0] ^ v[1] ^ v[2] ^ v[3])
        v = _rounds((v[0], v[1] ^ Word(0xDD), v[2], v[3]), 4)
        halves[row, 1] = np.int64(v[0] ^ v[1] ^ v[2] ^ v[3])
        start = stop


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
