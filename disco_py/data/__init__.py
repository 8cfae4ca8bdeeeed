"""Source -> records -> examples -> batches. Nothing here imports torch or Transformers."""

from disco_py.data.corpus import Batches, Corpus
from disco_py.data.open import Data, open_data, present_sources, read_texts, reopen, sources_of
from disco_py.data.options import ReadOptions
from disco_py.data.packing import IGNORED, Batch

__all__ = [
    "IGNORED",
    "Batch",
    "Batches",
    "Corpus",
    "Data",
    "ReadOptions",
    "open_data",
    "present_sources",
    "read_texts",
    "reopen",
    "sources_of",
]
