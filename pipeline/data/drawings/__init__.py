"""Normalizing drawings in any style to white ink on black. Start at `ink.extract_ink`.

The thresholds were tuned empirically. Stored models depend on the resulting pixels, so a changed threshold
is a change of the model format. `background`, `ruling` and `strokes` need SciPy, which is slow to import,
so other modules import them only inside functions.
"""
