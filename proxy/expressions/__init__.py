"""Expressions without columns, and the types, operators and functions that they are made of."""
