"""Tables as SQL sees them: schemas, column types, name lookup, and their layout in Milvus."""
