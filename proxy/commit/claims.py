"""What a proxy tells the others about a table or an advisory lock, as a claim in Milvus.

A claim *holds* a lease, or *waits* for it. Both expire on Milvus's clock unless they are renewed.
One that *commits* never expires: it keeps other proxies out while a journal is unfinished.
"""

from typing import Literal

import msgspec

from proxy.errors import SqlError, State
from proxy.milvus.engine import Engine
from proxy.milvus.system import Claim

TABLE = "table "
_LOGICAL_BITS = 18


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    """The value of a claim. The embedded engine reads `state` and `expires` too."""

    state: Literal["holds", "waits", "commits"]
    proxy: str
    expires: int = 0  # in milliseconds
    since: int = 0  # the timestamp at which it began to wait
    holding: frozenset[str] = frozenset()  # the firm holds of the transactions that wait
    busy: int = 0  # a timestamp at which the lease was still in use, though it had been asked for

    def claim(self, subject: str, owner: str) -> Claim:
        return Claim(subject, owner, msgspec.json.encode(self).decode())

    def lasting(self, seconds: float, timestamp: int) -> "Terms":
        expires = (timestamp >> _LOGICAL_BITS) + int(seconds * 1000)
        return msgspec.structs.replace(self, expires=expires)

    def stands_at(self, timestamp: int) -> bool:
        return self.state == "commits" or self.expires >= timestamp >> _LOGICAL_BITS


def terms_of(claim: Claim) -> Terms:
    try:
        return msgspec.json.decode(claim.value, type=Terms)
    except msgspec.DecodeError:
        message = f'the claim "{claim.key}" in the system collection has an unknown format'
        hint = "A newer pgmilvus may have written it."
        raise SqlError(State.OBJECT_NOT_IN_PREREQUISITE_STATE, message, hint=hint) from None


def table_subject(table: str) -> str:
    return f"{TABLE}{table}"


async def new_timestamp(engine: Engine) -> int:
    """Milvus's clock, which is past every write that has been acknowledged."""
    return int((await engine.transport.look_up("AllocTimestamp")).timestamp)
