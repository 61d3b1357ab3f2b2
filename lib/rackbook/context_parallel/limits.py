"""Limits of size, apart from the code that needs numpy, so that a spec can check them."""

MAX_BLOCKS = 1 << 20  # 128M tokens in blocks of 128
MAX_RANKS = 16_384
MAX_BATCHES = 10_000
MAX_CHARACTERS = 1 << 26  # in a file of text: over ten million lengths
MAX_CELLS = 1 << 28  # in a .npy file: a block mask of 16,384 rows
