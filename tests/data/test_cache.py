import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from disco_py.data import cache, reopen
from disco_py.errors import DiscoError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISCO_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.txt").write_text("Some private words.")
    return tmp_path / "a.txt"


def files():
    return {path: path.stat().st_mtime_ns for path in [cache.folder(), *cache.folder().rglob("*")]}


def test_a_second_process_hits_the_cache_even_under_another_name(corpus, disco, file):
    corpus(file, context=64)
    before = files()
    disco("data", "demo", "--data", file.rename(file.with_name("b.txt")))
    assert files() == before


def test_changing_the_data_the_tokenizer_or_the_settings_misses(corpus, read, llama_style, file):
    corpus(file)
    stamp = file.stat()
    file.write_text("Some private birds.")
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert "birds" in read(file)[0][0]
    corpus(file, using=llama_style)
    corpus(file, context=64)
    corpus(file, truncate=True)
    corpus(file, holdout=0.2, packing=False)  # these leave the tokens as they are
    assert len(cache.entries()) == 5


def test_only_the_owner_can_read_the_cache(corpus, file):
    corpus(file)
    assert {path.stat().st_mode & 0o777 for path in files()} == {0o600, 0o700}


def test_a_failed_write_leaves_nothing(corpus):
    with pytest.raises(DiscoError):
        corpus([{"text": "a b"}] * 9000 + [{"other": 1}])
    assert not list(cache.folder().iterdir())


def test_a_damaged_entry_is_made_again(read, file):
    right = read(file)
    (cache.entries()[0].path / "tokens").write_bytes(b"12345678")
    assert read(file) == right


def test_writers_of_one_entry_do_not_disturb_each_other(read, prose):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(read, [[{"text": prose[:50_000]}]] * 4))
    assert all(result == results[0] for result in results)
    assert len(list(cache.folder().iterdir())) == 1


def test_open_data_outlives_a_cleared_cache_and_a_handle_says_it_is_gone(corpus, tokenizer, file):
    data = corpus(file)
    cache.clear()
    assert tokenizer.decode(next(data.once(1)).input_ids[0].tolist()).startswith("Some private")
    with pytest.raises(DiscoError, match="no longer in the cache"):
        reopen(data.handle(), tokenizer)
