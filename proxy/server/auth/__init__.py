"""Who gets in: users, passwords, certificates, and the rights in Milvus that they lead to."""
