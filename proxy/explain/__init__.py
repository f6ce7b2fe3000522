"""EXPLAIN: the plan that would run, and with ANALYZE what came of it.

The statement is prepared and bound as any other, and `Recorder` looks on where it reads. So there
is no second planner that could drift from the first.
"""
