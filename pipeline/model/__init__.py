"""A model (an encoder with a few-shot method), the head that it fits to a set of classes, and their files."""
