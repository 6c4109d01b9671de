"""A tiny model in open_clip's format, with random weights."""

import json
import string

import torch
from safetensors.torch import save_file

CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "layers": 1, "width": 32, "head_width": 16},
    "text_cfg": {"context_length": 12, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 1},
}


def create_clip_directory(directory, seed=0):
    """Return the directory, and the model as open_clip builds it."""
    import open_clip

    torch.manual_seed(seed)
    model = open_clip.CLIP(**CONFIG).eval()
    directory.mkdir()
    normalization = {"mean": [0.5] * 3, "std": [0.25] * 3}
    (directory / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": CONFIG, "preprocess_cfg": normalization})
    )
    save_file(
        {name: weight.contiguous() for name, weight in model.state_dict().items()},
        directory / "open_clip_model.safetensors",
    )
    return directory, model


def update_model_config(directory, section, values):
    path = directory / "open_clip_config.json"
    config = json.loads(path.read_text())
    config["model_cfg"].setdefault(section, {}).update(values)
    path.write_text(json.dumps(config))


def add_hf_tokenizer(directory, **options):
    """Give the model a BERT-style tokenizer with a token for each word of its prompt and each character."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    characters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "photo", "of", *characters]
    tokens += [f"##{character}" for character in characters]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing([{"ids": [2]}, {"seq": "A"}, {"ids": [3]}])
    tokenizer.save(str(directory / "tokenizer.json"))
    special_tokens = {"pad_token": {"__type": "AddedToken", "content": "[PAD]"}, "sep_token": "[SEP]"}
    (directory / "tokenizer_config.json").write_text(json.dumps(special_tokens))
    values = {"hf_tokenizer_name": "test/tokenizer", "tokenizer_kwargs": options, "pool_type": "last"}
    update_model_config(directory, "text_cfg", values)
