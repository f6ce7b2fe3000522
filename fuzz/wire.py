"""A client's bytes decode alike, or fail alike, however the network cuts them up."""

from struct import pack

from proxy.errors import FatalError, SqlError
from proxy.wire import frontend
from proxy.wire.decoder import Decoder
from tests.support import raw

MAX_MESSAGE = 300  # low, so that inputs reach the path that drops a message
# Refused only when it comes in one piece with the request, so here the cuts do matter.
SMUGGLED = ("08P01", b"received unencrypted data after a request for encryption")
LOGIN = raw.startup() + raw.message(b"p", b"secret\0")
REQUESTS = [raw.message(b"", pack("!i", code)) for code in (80877103, 80877104)]
MESSAGES = [
    raw.query("SELECT 'é'"),
    raw.query("x" * MAX_MESSAGE),
    raw.parse("SELECT $1, $2", "s", (23, 0)),
    raw.bind(b"1", None, statement="s", portal="p", formats=(0, 1), results=(1,)),
    raw.describe(b"P", "p"),
    raw.execute("p", 10),
    raw.close(b"S", "s"),
    raw.message(b"d", b"1\ta\n"),
    raw.message(b"f", b"why\0"),
    raw.message(b"F", bytes(10)),
    *map(raw.message, (b"c", b"H", b"S", b"X")),
]

# The first byte picks the size of the pieces. If it is odd, the client has logged in already.
SEEDS = [
    b"\0" + LOGIN + b"".join(MESSAGES),
    b"\2" + raw.message(b"", pack("!iii", 80877102, 1, 2)),
    *(b"\0" + request + LOGIN for request in REQUESTS),
    *(b"\1" + message + raw.message(b"S") for message in MESSAGES),
]
WORDS = [word for word in (LOGIN, *REQUESTS, *MESSAGES, b"\xff" * 4) if len(word) <= 64]


def check(data):
    if not data:
        return
    size, logged_in = divmod(data[0], 2)
    stream = LOGIN * logged_in + data[1:]
    pieces = [stream[at : at + size + 1] for at in range(0, len(stream), size + 1)]
    cut, whole = list(outcomes(pieces)), list(outcomes([stream]))
    assert cut == whole or whole[-1:] == [SMUGGLED]


def outcomes(pieces):
    """The messages and errors that the server would see."""
    decoder, ready = Decoder(MAX_MESSAGE), False
    for piece in pieces:
        decoder.feed(piece)
        while True:
            try:
                message = decoder.next_message()
            except SqlError as error:
                yield error.sqlstate, error.message.encode()
                if isinstance(error, FatalError) or not ready:
                    return
                decoder.failed()
                continue
            if message is None:
                break
            yield message
            if isinstance(message, frontend.PasswordMessage):
                decoder.logged_in()
                ready = True
