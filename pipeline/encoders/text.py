"""Embedding class names with a text tower, in the space of its image tower's pooled features."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.errors import InputError, summarize_error
from ..core.io import hash_values
from ..core.logging import track_progress
from .cache import get_or_compute_embeddings
from .open_clip_loader import fetch_open_clip_weights, load_text_tower, load_tokenizer, read_open_clip_config
from .precision import (
    enable_mixed_precision,
    get_matmul_parameters,
    get_numerics_fingerprint,
    round_to_bfloat16,
)

PROMPT_TEMPLATE = "a photo of {}"
SYMBOL_NAMES = {"-": "minus", ".": "point", "/": "slash", "\\": "backslash", "#": "sharp", "*": "star"}
INDEX_PREFIX_PATTERN = r"^(\d+)[._](?=[^\W\d])"


def embed_class_names(source: str, labels: Sequence[str], device: torch.device) -> Tensor:
    """Embed class labels with a text tower.

    Labels that would get the same tokens, such as `1_euro` and `2_euro`, get more literal prompts, so a
    label's vector can depend on the other labels. Those that no prompt separates, such as `ice_cream` and
    `ice cream`, get exactly equal vectors.

    Args:
        source: The model's directory or hub repository.
        labels: The labels of all classes.
        device: Where to compute.

    Returns:
        Unit vectors, [labels, embedding_dim].

    Raises:
        InputError: The text tower or its tokenizer cannot be loaded.
    """
    try:
        embed_phrases = _create_phrase_embedder(source, device)
        vectors = embed_phrases([format_label(label) for label in labels])
        # Comparing vectors finds equal tokens without loading the tokenizer when all prompts are cached.
        for rewrite_labels in DISAMBIGUATION_STEPS:
            for indices in _find_equal_rows(vectors):
                candidates = embed_phrases(rewrite_labels([labels[index] for index in indices]))
                if (candidates != candidates[0]).any():
                    vectors[indices] = candidates
    except Exception as error:  # the hub, open_clip and tokenizers share no error type
        cause = error if isinstance(error, InputError) else summarize_error(error)
        raise InputError(f"cannot load the text tower of {source} ({cause})") from error
    return vectors.to(device)


def _find_equal_rows(vectors: Tensor) -> list[list[int]]:
    groups = defaultdict(list)
    for index, vector in enumerate(vectors.numpy()):
        groups[vector.tobytes()].append(index)
    return [indices for indices in groups.values() if len(indices) > 1]


def _create_phrase_embedder(source: str, device: torch.device) -> Callable[[list[str]], Tensor]:
    """The result returns CPU vectors, and loads the tower only for a phrase that is not cached."""
    weights_path = fetch_open_clip_weights(source).resolve()
    file_stat = weights_path.stat()
    cache_namespace = hash_values(
        str(weights_path),
        file_stat.st_size,
        file_stat.st_ctime_ns,
        read_open_clip_config(source),
        get_numerics_fingerprint(device),
    )
    get_prompt_encoder = cache(lambda: _load_prompt_encoder(source, device))

    def embed_phrases(phrases: list[str]) -> Tensor:
        prompts = [PROMPT_TEMPLATE.format(phrase) for phrase in phrases]

        def compute_missing(indices: list[int]) -> Tensor:
            encode_prompt = get_prompt_encoder()
            return torch.cat([encode_prompt(prompts[index]) for index in track_progress(indices, "names")])

        return get_or_compute_embeddings(
            cache_namespace, [prompt.encode() for prompt in prompts], compute_missing
        )

    return embed_phrases


def _load_prompt_encoder(source: str, device: torch.device) -> Callable[[str], Tensor]:
    """The result takes one prompt at a time, so that a vector depends on nothing but its own tokens."""
    tokenize, tower = load_tokenizer(source), load_text_tower(source).to(device)
    round_to_bfloat16(rounded_weights := get_matmul_parameters(tower))

    @torch.no_grad()
    def encode_prompt(prompt: str) -> Tensor:
        tokens = tokenize(prompt).to(device)
        with enable_mixed_precision(rounded_weights, device):
            vector = tower(tokens)
        return F.normalize(vector.float())

    return encode_prompt


def format_label(label: str) -> str:
    """Write `017.Cardinal`, `Granny_Smith` or `passionFruit` as a caption would."""
    return _split_words(re.sub(INDEX_PREFIX_PATTERN, "", label))


def spell_out_labels(labels: Sequence[str]) -> list[str]:
    """Keep what `format_label` or a tokenizer drops: `1_euro` is "1 euro", and `A+` is "a plus"."""
    return [_split_words(_spell_out_symbols(label)) for label in labels]


def mark_capital_letters(labels: Sequence[str]) -> list[str]:
    """As `spell_out_labels`, and a single uppercase letter is "capital a"."""

    def mark_letter(match: re.Match[str]) -> str:
        return f"capital {match[0]}" if match[0].isupper() else match[0]

    return spell_out_labels([re.sub(r"(?<![^\W_])\w(?![^\W_])", mark_letter, label) for label in labels])


def drop_common_prefix(labels: Sequence[str]) -> list[str]:
    """As `spell_out_labels`, from the last shared word on, so that truncation keeps the difference."""
    word_lists = [phrase.split() for phrase in spell_out_labels(labels)]
    shared_words = list(takewhile(lambda words: len(set(words)) == 1, zip(*word_lists, strict=False)))
    start = max(len(shared_words) - 1, 0)
    return [" ".join(words[start:]) for words in word_lists]


# Tried in this order on each group of labels that a tokenizer cannot distinguish.
DISAMBIGUATION_STEPS = (spell_out_labels, mark_capital_letters, drop_common_prefix)


def _split_words(text: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_/\\-]", " ", text)
    return " ".join(words.encode(errors="replace").decode().split()).lower()


def _spell_out_symbols(label: str) -> str:
    # An underscore, a hyphen inside a word and the dot after an index only separate words.
    text = re.sub(r"(?<=[^\W_])-(?=[^\W_])|_", " ", re.sub(INDEX_PREFIX_PATTERN, r"\1 ", label))
    return "".join(
        f" {SYMBOL_NAMES.get(character) or unicodedata.name(character).removesuffix(' SIGN')} "
        if unicodedata.category(character)[0] in "PS"
        else character
        for character in text
    )
