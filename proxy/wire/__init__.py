"""PostgreSQL's protocol, version 3.0, without I/O.

Feed received bytes to a `Decoder` and take `frontend` messages out of it. The functions of
`backend` give the bytes to send back.
"""
