"""The on-disk embedding cache."""

from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
import pytest
import torch
from helpers import create_photo, create_timm_directory

from pipeline.encoders import cache
from pipeline.encoders.cache import DATABASE_FILENAME, get_or_compute_embeddings
from pipeline.encoders.precision import get_numerics_fingerprint, hash_python_source
from pipeline.model.loading import load_or_create_model


def look_up_values(values, missed_indices=None):
    """Pass `values` through the cache, as constant vectors. Misses are appended to `missed_indices`."""

    def compute_missing(indices):
        if missed_indices is not None:
            missed_indices.extend(indices)
        return torch.tensor([[float(values[index])] * 1000 for index in indices])

    inputs = [str(value).encode() for value in values]
    return get_or_compute_embeddings("namespace", inputs, compute_missing)[:, 0].tolist()


def test_encoder_computes_only_uncached_images_and_matches_uncached_results(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))  # other tests may create the same weights
    directory, network_outputs = str(create_timm_directory(tmp_path / "timm")), []

    def embed_photos(count):
        model = load_or_create_model(directory, torch.device("cpu")).model
        network_outputs.clear()
        model.encoder.network.register_forward_hook(
            lambda _module, _args, output: network_outputs.extend(output)
        )
        return model.embed(
            np.stack([model.config.preparation(create_photo(1, index)) for index in range(count)])
        )

    embed_photos(3)
    cached = embed_photos(5)
    assert len(network_outputs) == 2
    with monkeypatch.context() as patch:
        patch.setenv("FEWSHOT_CACHE", "off")
        assert embed_photos(5).equal(cached) and len(network_outputs) == 5
    create_timm_directory(tmp_path / "timm")  # different weights at the same path
    assert not embed_photos(5).equal(cached) and len(network_outputs) == 5


@pytest.fixture
def run_as_new_process(tmp_path, monkeypatch):
    """Limit the cache to about 90 vectors. The result looks up values in batches, and counts the misses."""
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_DATABASE_BYTES", 400_000)

    def count_misses(values):
        monkeypatch.setattr(cache, "PROCESS_START_NS", cache.PROCESS_START_NS + 1000)
        missed_indices = []
        for batch in map(list, batched(values, 4, strict=False)):
            assert look_up_values(batch, missed_indices) == batch
        return len(missed_indices)

    return count_misses


def test_cache_evicts_the_least_recently_used_entries(run_as_new_process):
    first, second, third = range(35), range(100, 135), range(200, 235)
    assert [run_as_new_process(values) for values in (first, second, first, third)] == [35, 35, 0, 35]
    assert run_as_new_process(first) == run_as_new_process(third) == 0
    assert run_as_new_process(second) > 0


def test_dataset_slightly_larger_than_the_cache_gets_hits_on_each_later_pass(run_as_new_process):
    assert run_as_new_process(range(100)) == 100
    for _ in range(3):
        assert 0 < run_as_new_process(range(100)) < 60


def test_numerics_fingerprint_ignores_the_thread_count(monkeypatch):
    expected = get_numerics_fingerprint(torch.device("cpu"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    assert get_numerics_fingerprint(torch.device("cpu")) == expected


def test_source_hash_depends_on_code_but_not_on_comments_or_docstrings(tmp_path):
    sources = {
        "original": "class A:\n  def scale(x): return 2 * x",
        "documented": '"""Text."""\nclass A:\n  def scale(x):\n    "Text."\n    return 2 * x  # text',
        "changed": "class A:\n  def scale(x): return 3 * x",
    }
    for name, source in sources.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "module.py").write_text(source)
    original, documented, changed = (hash_python_source(tmp_path / name) for name in sources)
    assert original == documented != changed


def test_cache_stays_within_its_size_under_concurrent_writers(tmp_path, run_as_new_process):
    batches = [list(range(start, start + 8)) for start in range(0, 600, 4)]
    with ThreadPoolExecutor(4) as pool:  # each call opens its own connection, as a process would
        assert list(pool.map(look_up_values, batches)) == batches
    assert (tmp_path / DATABASE_FILENAME).stat().st_size < 600_000


def test_cache_recomputes_when_corrupt_or_unwritable(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path))
    look_up_values([1])
    database_path, missed_indices = tmp_path / DATABASE_FILENAME, []
    content = database_path.read_bytes()
    assert np.float32(1).tobytes() in content
    database_path.write_bytes(content.replace(np.float32(1).tobytes(), np.float32(2).tobytes()))
    assert look_up_values([1]) == [1]
    database_path.write_bytes(b"no database" * 100)
    assert look_up_values([1]) == look_up_values([1], missed_indices) == [1] and not missed_indices
    monkeypatch.setenv("FEWSHOT_CACHE", str(database_path / "inside a file"))
    assert look_up_values([1]) == [1]
