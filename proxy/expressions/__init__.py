"""Expressions without columns, and the types, operators and functions that they are made of."""

from proxy.expressions.typed import plan_typed, plan_value, resolve_type

__all__ = ["plan_typed", "plan_value", "resolve_type"]
