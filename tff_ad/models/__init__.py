"""Keras models as the algorithms see them."""
