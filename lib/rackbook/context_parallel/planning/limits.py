"""Size limits. They have their own module so that the spec can check them without numpy."""

MAX_BLOCK = 1 << 20  # tokens per block
MAX_BLOCKS = 1 << 20  # 128M tokens in blocks of 128
MAX_RANKS = 16_384
MAX_BATCHES = 10_000
MAX_DOCUMENTS = 1 << 24  # in a .npy file, or drawn for one sequence
MAX_CELLS = 1 << 28  # in a .npy block mask, which is 16,384 rows
MAX_CHARACTERS = 1 << 26  # in a file of text: over ten million lengths
