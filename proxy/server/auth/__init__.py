"""Who gets in: users, passwords, certificates, and the privileges in Milvus that they lead to."""
