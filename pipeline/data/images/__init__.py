"""Decoding images and transforming them into model inputs. Start at `transform.ImageTransform`."""
