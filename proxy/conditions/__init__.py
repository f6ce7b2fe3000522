"""WHERE conditions: planned once, and bound to a `Filter` for each execution."""
