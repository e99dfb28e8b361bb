"""Figures on held-out data, with their uncertainty."""
