"""The data of COPY FROM: its options, and its text, CSV and binary formats."""
