"""WHERE conditions: planned once, and bound to a `Filter` for each execution."""

from proxy.conditions.planning import Condition, plan_condition

__all__ = ["Condition", "plan_condition"]
