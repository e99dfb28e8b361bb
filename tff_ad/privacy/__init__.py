"""Differential privacy whose unit is the person, and an audit of what a model gives away."""
