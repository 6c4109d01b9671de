"""Episodic training. `trainer.Trainer` is the entry point, and `loop.train_model` is the loop."""
