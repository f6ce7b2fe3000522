"""One worker: all that serves clients. It runs in the main process, or as one of several."""

import gc
import logging
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from proxy.companion import Companion
from proxy.config import CompanionConfig, Config
from proxy.milvus import Endpoint, freshness
from proxy.server.auth.accounts import Accounts
from proxy.server.auth.gate import Gate
from proxy.server.auth.policy import Policy
from proxy.server.embedding import make_models
from proxy.server.listener import Listener
from proxy.server.ops.metrics import Meter
from proxy.server.registry import Registry
from proxy.server.workers.calls import answer_calls
from proxy.session.coordinator import Coordinator
from proxy.session.shared_memory import SharedMemory
from proxy.session.state import Services

Adopt = Callable[[Policy], None]

_YOUNG_OBJECTS = 10_000  # more than a batch of rows, or the searches in flight, keep alive
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Setup:
    config: Config
    endpoint: Endpoint
    policy: Policy
    addresses: list[Path] = field(default_factory=list)  # where workers answer each other


@asynccontextmanager
async def serving(
    setup: Setup, memory: SharedMemory, sockets: Sequence[socket.socket]
) -> AsyncIterator[Adopt]:
    async with AsyncExitStack() as stack:
        companion = make_companion(setup.config.companion)
        if companion.unavailable and memory.worker == 0:
            _log.warning(
                "Searches work, but not the catalog or full SQL. %s", companion.unavailable
            )
        companion.start()
        stack.push_async_callback(companion.stop)
        registry = Registry(memory, setup.addresses)
        if setup.addresses:
            calls = await answer_calls(setup.addresses[memory.worker], registry.answer)
            stack.callback(calls.close)
        models = make_models(setup.config)
        stack.push_async_callback(models.close)
        services = Services(setup.config, companion, registry, Coordinator(memory), models)
        freshness.share(services.coordinator.writes)
        accounts = Accounts(services, setup.endpoint, setup.policy.secret)
        stack.push_async_callback(accounts.close)
        gate, meter = Gate(setup.policy, accounts, memory), Meter(memory, setup.config.log)
        listener = Listener(services, registry, accounts, gate, meter)
        stack.push_async_callback(listener.stop)
        _tune_collector()
        await listener.start(sockets)

        def adopt(policy: Policy) -> None:
            listener.gate = Gate(policy, accounts, memory)

        yield adopt


def _tune_collector() -> None:
    gc.freeze()  # full collections, which pause all clients, then skip the program itself
    gc.set_threshold(_YOUNG_OBJECTS)
    # Each read closes its generators, so the event loop need not keep a register of them.
    sys.set_asyncgen_hooks(firstiter=None)


def make_companion(config: CompanionConfig) -> Companion:
    return Companion(
        Path(config.programs) if config.programs else None,
        backends=config.backends,
        user_backends=config.user_backends,
        memory_mb=config.memory_mb,
        temporary_mb=config.temporary_mb,
        statement_seconds=config.statement_seconds,
    )
