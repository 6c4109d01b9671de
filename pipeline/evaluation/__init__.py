"""Evaluation protocols: N-way K-shot episodes, and cross-validation on a user's classes."""
