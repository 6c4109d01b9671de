"""Zero-shot classification: predicting classes from their attributes, with no example images."""
