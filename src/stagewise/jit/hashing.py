"""Counter-based random numbers: each is a function of a key and an index, and of no other draw."""

import hashlib

import numpy as np

from stagewise.jit import Array, inline, kernel


def derive_key(*parts: int | str) -> int:
    """Return a 62-bit key for one purpose, such as `(seed, "rows", round)`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


@inline
def random_bits(key: int, index: int) -> int:
    """Return 53 random bits: the `index`-th output of the SplitMix64 generator seeded by `key`."""
    state = np.uint64(key) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((state ^ (state >> np.uint64(31))) >> np.uint64(11))  # type: ignore[return-value]


@inline
def random_fraction(key: int, index: int) -> float:
    """Return a number drawn uniformly from [0, 1)."""
    return random_bits(key, index) * 2.0**-53


def random_fractions(key: int, count: int, start: int = 0) -> Array:
    """Return `count` values of `random_fraction`, from index `start` on."""
    fractions = np.empty(count)
    _fill_fractions(key, start, fractions)
    return fractions


def hash_integers(key: int, values: Array) -> Array:
    """Return `random_bits` at each of the int64 `values`."""
    hashes = np.array(values, np.int64)
    _hash_in_place(key, hashes)
    return hashes


@kernel
def _hash_in_place(key: int, values: Array) -> None:
    for index in range(len(values)):
        values[index] = random_bits(key, values[index])


@kernel
def _fill_fractions(key: int, start: int, fractions: Array) -> None:
    for index in range(len(fractions)):
        fractions[index] = random_fraction(key, start + index)
