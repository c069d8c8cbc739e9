"""Bounds on a workload, set far above real use, that keep every count and time within 64 bits."""

from typing import Final

MAX_TOKENS: Final = 1_000_000_000
MAX_REQUESTS: Final = 1_000_000_000
MAX_CALLS: Final = 1_000_000  # of one program
MAX_CLASSES: Final = 100
MAX_NAMES: Final = 1_000_000  # of adapters, schemas or images to draw from
MAX_IMAGES: Final = 10_000  # of one prompt
MAX_SIDE: Final = 100_000  # of an image, in pixels
MAX_SAMPLES: Final = 1 << 14
MAX_PRIORITY: Final = 1_000_000_000_000_000
MAX_YEARS: Final = 100
MAX_SPAN_NS: Final = MAX_YEARS * 365 * 86_400 * 1_000_000_000
MAX_LINE_BYTES: Final = 64 << 20
MAX_DOCUMENT_BYTES: Final = 2 << 30
# Once this many bytes are unpacked, a gzip file may have given so many times as much as was read of it.
FREE_GZIP_BYTES: Final = 32 << 20
MAX_GZIP_RATIO: Final = 500

# Requests that are read or made at a time.
BATCH: Final = 2048
# A trace of up to this many cells (about 40 bytes each) is kept from its first pass; a larger one is read again.
KEPT_CELLS: Final = 1_000_000
