"""Independent random streams from one seed."""

import zlib

import numpy as np


def derived_seed(seed: int, *purpose: int | str) -> int:
    words = [zlib.crc32(word.encode()) if isinstance(word, str) else word for word in purpose]
    return int(np.random.SeedSequence([seed, *words]).generate_state(1)[0] >> 1)
