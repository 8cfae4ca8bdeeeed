"""Training a small byte-level BPE tokenizer, and the English that every Python ships with."""

from collections.abc import Iterable
from functools import cache

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from disco_py.errors import DiscoError
from disco_py.task.tokenizer import Tokenizer

END_OF_TEXT = "<|endoftext|>"
MIN_VOCAB_SIZE = 257  # every byte, and the end of text
MAX_VOCAB_SIZE = 1_000_000


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learn at most `vocab_size` tokens from `texts`. Any text can be encoded afterwards."""
    if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise DiscoError(
            f"The vocabulary size must be from {MIN_VOCAB_SIZE} to {MAX_VOCAB_SIZE}, "
            f"not {vocab_size}."
        )
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer.assemble(
        backend.to_str().encode(), {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
    )


def demo_documents() -> list[str]:
    """The prose of Python's language reference, a document a topic.

    Topics quote each other, so a paragraph is kept only where it first appears: otherwise held-out
    text would also be trained on.
    """
    from pydoc_data.topics import topics

    seen: set[str] = set()
    documents = []
    for topic in topics.values():
        paragraphs = (" ".join(block.split()) for block in topic.split("\n\n"))
        fresh = [p for p in dict.fromkeys(paragraphs) if p not in seen and _is_prose(p)]
        seen.update(fresh)
        if fresh:
            documents.append("\n".join(fresh))
    return documents


def _is_prose(paragraph: str) -> bool:
    plain = sum(character.isalpha() or character == " " for character in paragraph)
    return paragraph.endswith((".", ":")) and plain > 0.85 * len(paragraph)


@cache
def demo_tokenizer() -> Tokenizer:
    return train_bpe(demo_documents(), vocab_size=2048)
