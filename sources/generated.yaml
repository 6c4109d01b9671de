# Handwriting-like characters drawn by pipeline/data/sources/generated.py. Not a benchmark.
title: generated characters
reader: generated
kind: drawings
rotations: true
