"""Class labels as prompts and tokens."""

import pytest
import torch
from clips import add_hf_tokenizer, create_clip_directory, update_model_config
from helpers import create_photo

from pipeline import Classifier
from pipeline.core.errors import InputError
from pipeline.encoders.open_clip_loader import load_tokenizer
from pipeline.encoders.text import embed_class_names

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A model whose tokenizer strips punctuation, as SigLIP's does, and keeps 7 characters of a label."""
    directory, _ = create_clip_directory(tmp_path_factory.mktemp("prompts") / "clip")
    add_hf_tokenizer(directory, clean="canonicalize")
    return str(directory)


@pytest.mark.parametrize(
    "expected_phrases",
    [
        {"1_euro": "1 euro", "2_euro": "2 euro", "017.Cardinal": "cardinal", "Red_Fox": "red fox"},
        {"A+": "a plus", "A-": "a minus", "A": "a", "B+": "b"},
        {"1.5": "1 point 5", "15": "15"},
        {"1/2": "1 slash 2", "1-2": "1 2"},
        {"€": "euro", "£": "pound"},
        {"a": "a", "A": "capital a"},
        {"very long size 1": "size 1", "very long size 2": "size 2"},
    ],
)
def test_only_colliding_labels_get_more_literal_prompts(source, expected_phrases):
    vectors = embed_class_names(source, list(expected_phrases), CPU)
    assert len(vectors.unique(dim=0)) == len(expected_phrases)
    for vector, phrase in zip(vectors, expected_phrases.values(), strict=True):
        assert vector.equal(embed_class_names(source, [phrase], CPU)[0]), phrase


def test_inseparable_labels_get_exactly_equal_vectors(source):
    expected = embed_class_names(source, ["ice tea"], CPU)
    vectors = embed_class_names(source, ["ice_tea", "Ice Tea", "ice-tea"], CPU)
    assert (vectors == expected).all()


def test_adding_a_colliding_class_gives_the_name_vectors_of_a_new_fit(source):
    classifier = Classifier(
        {"1_euro": [create_photo(0, 0)], "cent": [create_photo(1, 0)]}, source, device="cpu"
    )
    classifier.add("2_euro", [create_photo(2, 0)])
    assert classifier.head.examples.name_embeddings.equal(
        embed_class_names(source, ["1 euro", "2 euro", "cent"], CPU)
    )


@pytest.mark.parametrize(("strip_sep_token", "end_id"), [(False, 3), (True, 0)])
def test_hf_tokenizer_pads_truncates_and_strips_as_open_clip_does(tmp_path, strip_sep_token, end_id):
    directory, _ = create_clip_directory(tmp_path / "clip")
    add_hf_tokenizer(directory, strip_sep_token=strip_sep_token)
    tokenize = load_tokenizer(str(directory))
    assert tokenize("photo of").tolist() == [[2, 4, 5, end_id] + [0] * 8]
    assert tokenize("photo " * 20).tolist() == [[2] + [4] * 10 + [end_id]]


@pytest.mark.parametrize(
    ("values", "option"),
    [
        ({"tokenizer_mode": "clips"}, "clips"),
        ({"tokenizer_type": "tiktoken"}, "tiktoken"),
        ({"hf_tokenizer_name": "test/tokenizer", "tokenizer_kwargs": {"language": "fra_Latn"}}, "language"),
    ],
)
def test_unsupported_tokenizer_option_raises_input_error_naming_it(tmp_path, values, option):
    directory, _ = create_clip_directory(tmp_path / "clip")
    update_model_config(directory, "text_cfg", values)
    with pytest.raises(InputError, match=f"unsupported tokenizer options.*{option}"):
        embed_class_names(str(directory), ["cat"], CPU)
