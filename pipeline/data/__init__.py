"""From a user's files or a dataset's archives to preprocessed splits and episodes.

config          the `data`, `episodes` and `cub` sections of params.yaml
spec, download  the built-in datasets' files in sources/, and their archives
manifest        identifies a dataset by its content (with `hashes`), and opens it with a reader in sources/
preprocessing   converts a source's images to pixels, and writes or returns each `split`
episodes        samples N-way K-shot episodes from a split
labeled_images  a user's images with their labels and groups
"""
