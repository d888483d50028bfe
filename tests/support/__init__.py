"""Targets, inputs, float64 references and error bounds, shared by the op tests."""
