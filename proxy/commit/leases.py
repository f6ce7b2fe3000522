"""Leases, by which the proxies in front of one Milvus take turns at a table or an advisory lock.

A lease is a claim in the system collection that expires on Milvus's clock. To take one, a worker
writes a claim that *holds*, and reads all claims on the subject. If no other proxy's holds, the
lease is ours. Otherwise it leaves a claim that *waits*, and tries again once the way is clear.
The workers of one proxy do not stand in each other's way here, as their locks keep them apart.

A lease is kept and renewed until another proxy waits for it, so a proxy that is alone pays nothing
for a write. Transactions then have to leave it. Those that came for rows hold it *softly*: they
lose it after `PATIENCE_SECONDS`, as their commit takes it again and checks the rows. A *firm* hold,
that of a commit or an explicit lock, is never taken away.

A claim that *commits* never expires. It keeps other proxies out while a journal is unfinished.
"""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from proxy.errors import SqlError, State
from proxy.milvus.engine import Engine
from proxy.milvus.system import Claim, SystemCollection
from proxy.milvus.transport import Fault, MilvusError

PATIENCE_SECONDS = 5.0
# The rest of a lease's time is for calls that are on their way, and for jumps of Milvus's clock.
TRUSTED_PART, _RENEWED_PART = 0.6, 0.2
_LEAST_TURN_SECONDS = 0.05
_BUSY_SECONDS = 0.1
_CONTESTED_POLL, _ACTIVE_POLL, _IDLE_POLL = 0.01, 0.2, 1.0
_PARTING_SECONDS = 2.0
_LOGICAL_BITS = 18


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    """The value of a claim. Times are Milvus's, in milliseconds."""

    state: Literal["holds", "waits", "commits"]
    proxy: str
    expires: int = 0
    since: int = 0  # when it began to wait
    holding: frozenset[str] = frozenset()  # the firm holds of the transactions that wait
    busy: bool = False  # it has been asked for, and is still in use

    def claim(self, subject: str, owner: str) -> Claim:
        return Claim(subject, owner, msgspec.json.encode(self).decode())


def terms_of(claim: Claim) -> Terms:
    try:
        return msgspec.json.decode(claim.value, type=Terms)
    except msgspec.DecodeError:
        message = f'the claim "{claim.key}" in the system collection has an unknown format'
        hint = "A newer pgmilvus may have written it."
        raise SqlError(State.OBJECT_NOT_IN_PREREQUISITE_STATE, message, hint=hint) from None


def table_subject(table: str) -> str:
    return f"table {table}"


def lease_lost(subject: str) -> SqlError:
    return SqlError(
        State.SERIALIZATION_FAILURE,
        f"the lease on {subject} has lapsed",
        detail="This proxy was held up, or cut off from Milvus, so another may have had its turn.",
        hint="Nothing was written. Run the transaction again.",
    )


@dataclass(eq=False, slots=True)
class Hold:
    """One transaction's use of a lease."""

    _lease: "_Lease"
    claim: Claim
    is_firm: bool

    @property
    def is_valid(self) -> bool:
        held = self._lease.held
        return held is not None and held.owner == self.claim.owner

    def release(self) -> None:
        lease = self._lease
        lease.holds.discard(self)
        lease.used_at = time.monotonic()
        if lease.leaving_since and not lease.holds:
            lease.wake()


@dataclass(eq=False, slots=True)
class _Waiter:
    granted: asyncio.Future[Hold]
    is_firm: bool
    holding: Collection[str]
    waits: bool


@dataclass(eq=False, slots=True)
class _Lease:
    """Times other than `since` are those of `time.monotonic`."""

    subject: str
    keep_seconds: float
    on_taken: Callable[[int], None]
    wake: Callable[[], None]
    holds: set[Hold] = field(default_factory=set)
    waiters: list[_Waiter] = field(default_factory=list)
    claim: Claim | None = None  # the one that Milvus has of us
    terms: Terms | None = None
    written_at: float = -math.inf
    deadline: float = -math.inf  # until when the lease is surely ours
    is_clear: bool = True  # nobody was seen in the way, so the next claim is to hold
    since: int = 0
    used_at: float = 0.0
    turn_ends: float = 0.0
    leaving_since: float = 0.0  # another proxy waits, so no transaction is let in

    @property
    def held(self) -> Claim | None:
        return self.claim if time.monotonic() < self.deadline else None

    def grant(self, is_firm: bool) -> Hold:
        assert self.claim
        self.holds.add(hold := Hold(self, self.claim, is_firm))
        return hold

    def admit_waiters(self) -> None:
        for waiter in self.waiters:
            if not waiter.granted.done():
                waiter.granted.set_result(self.grant(waiter.is_firm))

    def refuse(self, waiters: Iterable[_Waiter], error: SqlError) -> None:
        for waiter in waiters:
            if not waiter.granted.done():
                own = SqlError(error.sqlstate, error.message, detail=error.detail, hint=error.hint)
                waiter.granted.set_exception(own)

    def refuse_impatient(self, user: str) -> None:
        error = SqlError(State.LOCK_NOT_AVAILABLE, f"{self.subject} is in use by {user}")
        self.refuse((each for each in self.waiters if not each.waits), error)


class Leases:
    """The leases that one worker takes in one database, with one set of credentials."""

    def __init__(self, engine: Engine, database: str, proxy: str, seconds: float) -> None:
        self._engine = engine
        self._claims = SystemCollection(engine, database)
        self._proxy = proxy
        self._seconds = seconds
        self._leases: dict[str, _Lease] = {}
        self._withdrawn: list[Claim] = []  # still to be deleted
        self._contested_at = -math.inf
        self._woken = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        engine.transport.before_closing.append(self._close)

    async def hold(
        self,
        subject: str,
        *,
        is_firm: bool,
        holding: Collection[str] = (),
        waits: bool = True,
        keep_seconds: float = 0.0,
        on_taken: Callable[[int], None] = lambda timestamp: None,
    ) -> Hold:
        """Wait for a lease. `holding` has the subjects of the caller's firm holds.

        Without `waits`, a lease that another proxy is using gives 55P03. `on_taken` is called with
        Milvus's timestamp whenever the lease comes to this worker.
        """
        if (lease := self._leases.get(subject)) is None:
            lease = self._leases[subject] = _Lease(subject, keep_seconds, on_taken, self._woken.set)
        if lease.held and not lease.leaving_since:
            return lease.grant(is_firm)
        waiter = _Waiter(asyncio.get_running_loop().create_future(), is_firm, holding, waits)
        lease.waiters.append(waiter)
        if self._keeper is None or self._keeper.done():
            self._keeper = asyncio.create_task(self._keep())
        self._woken.set()
        try:
            return await waiter.granted
        except asyncio.CancelledError:
            if not waiter.granted.cancelled() and not waiter.granted.exception():
                waiter.granted.result().release()
            raise
        finally:
            lease.waiters.remove(waiter)

    async def _keep(self) -> None:
        while self._leases or self._withdrawn:
            self._woken.clear()
            try:
                await self._poll()
            except SqlError as error:
                self._fail(error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), self._pause())

    def _pause(self) -> float:
        now = time.monotonic()
        if now < self._contested_at + 1:
            return _CONTESTED_POLL
        leases = self._leases.values()
        is_active = any(each.holds or each.waiters or now < each.used_at + 5 for each in leases)
        return min(_ACTIVE_POLL if is_active else _IDLE_POLL, self._seconds * _RENEWED_PART)

    def _fail(self, error: SqlError) -> None:
        if isinstance(error, MilvusError) and error.fault is Fault.FORBIDDEN:
            error.detail = "Proxies take turns at writing through leases, which are kept there."
            error.hint = (
                "Grant that privilege, as GRANT INSERT, UPDATE or DELETE does. "
                "If no other proxy writes to this Milvus, set milvus.only_writer = true."
            )
        self._withdrawn.clear()  # they expire
        for lease in list(self._leases.values()):
            lease.refuse(lease.waiters, error)
            if not lease.held:
                del self._leases[lease.subject]

    async def _poll(self) -> None:
        """Bring our claims up to date, read everyone's, and act on them."""
        for lease in list(self._leases.values()):
            self._leave_if_due(lease)
        withdrawn, self._withdrawn = self._withdrawn, []
        await self._claims.delete(withdrawn)
        if not (leases := list(self._leases.values())):
            return
        started = time.monotonic()
        timestamp = (await self._engine.transport.look_up("AllocTimestamp")).timestamp
        now = timestamp >> _LOGICAL_BITS
        if changed := [each for each in leases if self._restate(each, started, now)]:
            await self._claims.write(*(each.claim for each in changed if each.claim))
        for lease in changed:
            if lease.held:  # a renewal that came too late revives nothing
                lease.deadline = started + self._seconds * TRUSTED_PART
        found = await self._claims.read([each.subject for each in leases])
        others = self._of_others(found, now)
        for lease in leases:
            if lease.claim and lease.claim not in found:
                lease.deadline = 0.0  # another has taken it for expired
            if lease.held:
                self._as_holder(lease, others[lease.subject])
            elif lease.deadline == -math.inf and lease.terms:
                await self._as_waiter(lease, others[lease.subject], started, timestamp)

    def _leave_if_due(self, lease: _Lease) -> None:
        now = time.monotonic()
        if lease.held and lease.leaving_since:
            if lease.holds and now < lease.leaving_since + PATIENCE_SECONDS:
                return
            if any(each.is_firm for each in lease.holds):
                # Their transactions may be waiting for the very ones that are kept out.
                lease.leaving_since, lease.turn_ends = 0.0, now + PATIENCE_SECONDS
                lease.admit_waiters()
                return
            lease.is_clear = False
        elif lease.held:
            if lease.holds or now < lease.used_at + lease.keep_seconds:
                return
        elif lease.waiters and lease.deadline == -math.inf:
            return
        self._withdraw(lease)
        lease.holds.clear()
        lease.deadline, lease.leaving_since, lease.since = -math.inf, 0.0, 0
        if not lease.waiters and now > self._contested_at + 1:
            del self._leases[lease.subject]

    def _withdraw(self, lease: _Lease) -> None:
        if lease.claim:
            self._withdrawn.append(lease.claim)
        lease.claim = lease.terms = None

    def _restate(self, lease: _Lease, started: float, now: int) -> bool:
        """Word the claim that a lease needs now. True if that has to be written."""
        lease.since = lease.since or (now if lease.waiters else 0)
        if lease.held:
            is_busy = 0 < lease.leaving_since < started - _BUSY_SECONDS
            terms = Terms("holds", self._proxy, busy=is_busy or lease.turn_ends > started + 1)
        elif not lease.waiters or lease.deadline != -math.inf:
            return False
        elif lease.is_clear:
            terms = Terms("holds", self._proxy)
        else:
            holding = frozenset(name for each in lease.waiters for name in each.holding)
            terms = Terms("waits", self._proxy, since=lease.since, holding=holding)
        if terms == lease.terms and started < lease.written_at + self._seconds * _RENEWED_PART:
            return False
        # Others delete what has expired, so each attempt to hold has a key of its own.
        if lease.terms and lease.terms.state != terms.state:
            self._withdraw(lease)
        owner = lease.claim.owner if lease.claim else secrets.token_hex(8)
        dated = msgspec.structs.replace(terms, expires=now + int(self._seconds * 1000))
        lease.claim, lease.terms, lease.written_at = (
            dated.claim(lease.subject, owner),
            terms,
            started,
        )
        return True

    def _of_others(self, claims: list[Claim], now: int) -> dict[str, list[Terms]]:
        """By subject, the claims of other proxies that had not expired at that time."""
        others = defaultdict(list)
        for claim in claims:
            terms = terms_of(claim)
            if terms.state != "commits" and terms.expires < now:
                self._withdrawn.append(claim)
            elif terms.proxy != self._proxy:
                others[claim.subject].append(terms)
        return others

    def _as_holder(self, lease: _Lease, others: list[Terms]) -> None:
        now = time.monotonic()
        if not others:
            lease.leaving_since = lease.turn_ends = 0.0
            lease.admit_waiters()
            return
        if lease.terms and lease.terms.busy:
            lease.refuse_impatient("other transactions")
        else:
            self._contested_at = now
        if now >= lease.turn_ends and not lease.leaving_since:
            lease.leaving_since = now
            self._woken.set()

    async def _as_waiter(
        self, lease: _Lease, others: list[Terms], started: float, timestamp: int
    ) -> None:
        assert lease.terms
        holders = [each for each in others if each.state == "holds"]
        committers = {each.proxy for each in others if each.state == "commits"}
        if lease.terms.state == "holds" and not (holders or committers):
            now = time.monotonic()
            lease.deadline = lease.written_at + self._seconds * TRUSTED_PART
            # A turn lasts as long as it takes to pass the lease on.
            lease.used_at, lease.turn_ends = (
                now,
                now + min(1, max(_LEAST_TURN_SECONDS, now - started)),
            )
            lease.on_taken(timestamp)
            if lease.held:
                lease.admit_waiters()
            return
        is_patient = (timestamp >> _LOGICAL_BITS) < lease.since + PATIENCE_SECONDS * 1000
        own = lease.since, self._proxy
        is_behind = is_patient and any((each.since, each.proxy) < own for each in others)
        lease.is_clear = not (holders or committers or is_behind)
        if lease.is_clear or lease.terms.state == "holds":
            self._woken.set()
        for proxy in committers - {each.proxy for each in holders}:
            lease.refuse(lease.waiters, _unfinished(lease.subject, proxy))
        if busy := next((each for each in holders if each.busy), None):
            lease.refuse_impatient(f"the proxy {busy.proxy}")
            await self._break_deadlock(lease, timestamp >> _LOGICAL_BITS)
        else:
            self._contested_at = time.monotonic()

    async def _break_deadlock(self, lease: _Lease, now: int) -> None:
        """Refuse a waiter if the lease's holders wait for it, and have done so for longer."""
        for waiter in list(lease.waiters):
            reached, newest = set(waiter.holding), set(waiter.holding)
            while newest:
                waiting = [terms_of(each) for each in await self._claims.read(newest)]
                earlier = (
                    each
                    for each in waiting
                    if each.expires >= now
                    and (each.since, each.proxy) <= (lease.since, self._proxy)
                )
                newest = {name for each in earlier for name in each.holding} - reached
                reached |= newest
            if lease.subject in reached:
                hint = "Run the transaction again."
                error = SqlError(State.DEADLOCK_DETECTED, "deadlock detected", hint=hint)
                lease.refuse([waiter], error)

    async def _close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        for lease in self._leases.values():
            self._withdraw(lease)
        with suppress(SqlError, TimeoutError):
            await asyncio.wait_for(self._claims.delete(self._withdrawn), _PARTING_SECONDS)


def _unfinished(subject: str, proxy: str) -> SqlError:
    return SqlError(
        State.OBJECT_IN_USE,
        f"{subject} waits for a commit of the proxy {proxy}",
        detail="That proxy stopped, or lost Milvus, in the middle of it.",
        hint="Start it again. If it is gone for good, see `pgmilvus commits --help`.",
    )
