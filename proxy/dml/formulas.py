"""Formulas are in `computing`."""
