"""Definitions, planned: each turns a statement and a table into the table as it will be."""
