"""A gRPC client for unary calls, on the event loop itself.

grpc.aio hands each call to other threads and back, which cost more than the rest of a search.
`frames` is the vocabulary, `connection` is one socket, and `channel` replaces
connections as they end. Nothing here ever sends a request twice, but a failure says whether
the request surely went unprocessed.
"""
