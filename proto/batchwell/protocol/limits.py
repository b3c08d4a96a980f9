"""The most that a server accepts of each thing. docs/server.md lists them for users."""

OPEN_STREAMS = 4096  # StreamBatches, ReadRows, ReadSpans and ReadNames calls at once
WAITING_CALLS = 1 << 14  # that have arrived and not begun
BATCH_BYTES = 8 << 30  # of one batch on the wire
BATCH_SIZE = 1 << 32
WORLD_SIZE = 1 << 20
WORKERS = 1 << 10
READ_ROWS = 1 << 18  # in one ReadRows call
READ_SPANS = 1 << 18  # in one ReadSpans call, over all its columns
ARRAY_BYTES = 2 << 30  # of one selection or one set of weights, at 8 bytes a row
ARRAY_CACHE_BYTES = 4 << 30  # of all the arrays kept, and again of all the uploads in progress
ARRAY_IDLE_SECONDS = 300  # that an array is kept after the last request for it
FRAME_BYTES = 1 << 20  # of data in one message, either way
