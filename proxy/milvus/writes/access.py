"""The calls for Milvus's users, roles and grants. No change is ever sent twice."""

import secrets
from base64 import b64encode
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, NamedTuple

from proxy.catalog.privileges import ANY, ON_COLLECTION, QUERY, WRITES, Grant, Holdings
from proxy.errors import SqlError, State
from proxy.milvus import system
from proxy.milvus.protos import Message, common_pb, milvus_pb, new_request
from proxy.milvus.rpc.channel import Endpoint
from proxy.milvus.transport import (
    TIMEOUT_SECONDS,
    Fault,
    MilvusError,
    Tolerating,
    Transport,
    outcome_unknown,
)

# A grant names any other privilege only if that is a group of them.
_SINGLE_PRIVILEGES = frozenset(
    name.removeprefix("Privilege")
    for name in common_pb.ObjectPrivilege.DESCRIPTOR.values_by_name
    if not name.startswith("PrivilegeGroup")
) | {ANY}


class Directory(NamedTuple):
    """Milvus's users and its roles, which have separate names."""

    users: set[str]
    members: dict[str, set[str]]  # of each role

    def roles_of(self, user: str) -> list[str]:
        return sorted(role for role, members in self.members.items() if user in members)


async def accepts(endpoint: Endpoint, token: str) -> bool:
    """Whether Milvus takes a login. It checks that first, so to be denied the call proves it."""
    other = copy(endpoint)
    other.token = token
    transport = Transport(other)
    try:
        with Tolerating(Fault.BAD_LOGIN):
            with Tolerating(Fault.FORBIDDEN):
                await transport.look_up("GetVersion")
            return True
    finally:
        await transport.close()
    return False


async def accepts_anyone(endpoint: Endpoint, user: str = "pgmilvus") -> bool:
    """Whether Milvus has no access control. A server then still stores grants, to no effect."""
    return await accepts(endpoint, f"{user}:{secrets.token_hex(16)}")


def login_of(endpoint: Endpoint) -> tuple[str, str]:
    """The user and password of a token. An API key has neither."""
    user, colon, password = (endpoint.token or "").partition(":")
    return (user, password) if colon else ("", "")


def system_grants(role: str, database: str) -> set[Grant]:
    """What a role needs beside its tables, if it writes to any in a database."""
    return {Grant(role, database, ON_COLLECTION, system.NAME, each) for each in system.PRIVILEGES}


def without_unneeded(before: set[Grant], after: set[Grant], role: str, database: str) -> set[Grant]:
    """A role's grants, less its `system_grants` if it has lost its last privilege to write."""

    def writes(grants: set[Grant]) -> bool:
        holdings = Holdings(grants, database)
        return any(holdings.on(name) & WRITES for name in holdings.by_name.keys() - {system.NAME})

    return after - system_grants(role, database) if writes(before) and not writes(after) else after


def after_renames(before: set[Grant], database: str, fates: Mapping[str, str | None]) -> set[Grant]:
    """All roles' grants once some tables have these new names, or none."""
    by_role: dict[str, set[Grant]] = {}
    for each in before:
        by_role.setdefault(each.role, set()).add(each)
    after = set()
    for role, own in by_role.items():
        gone = {each for each in own if each.name in fates and each.is_on(database, each.name)}
        moved = {each._replace(name=name) for each in gone if (name := fates[each.name])}
        after |= without_unneeded(own, own - gone | moved, role, database)
    return after


def grants_stay(name: str, cause: SqlError) -> SqlError:
    message = f'any grants on "{name}" stay under that name'
    return SqlError(State.WARNING, message, detail=cause.message)


class Access:
    """Milvus judges these calls by the caller's privileges in `database`."""

    def __init__(self, transport: Transport, database: str) -> None:
        self._transport = transport
        self._database = database

    async def directory(self) -> Directory:
        users = await self._ask("ListCredUsers", milvus_pb.ListCredUsersRequest())
        return Directory(set(users.usernames), await self._members())

    async def roles_of(self, user: str) -> list[str]:
        """Anyone may ask for their own, and for the grants of those."""
        request = new_request("SelectUser", user={"name": user}, include_role_info=True)
        reply = await self._ask("SelectUser", request)
        return [role.name for each in reply.results for role in each.roles]

    async def grants(self, roles: Iterable[str], database: str) -> list[Grant]:
        """The grants that count in a database, including those on all databases."""
        found = []
        for role in roles:
            entity = {"role": {"name": role}, "db_name": database}
            reply = await self._ask("SelectGrant", new_request("SelectGrant", entity=entity))
            for each in reply.entities:
                name = each.grantor.privilege.name
                place = each.db_name or database, each.object.name, each.object_name
                found.append(Grant(role, *place, name, name not in _SINGLE_PRIVILEGES))
        return found

    async def create_user(self, name: str, password: str) -> None:
        await self._do("CreateCredential", (password,), username=name, password=_encoded(password))

    async def set_password(self, name: str, old: str, new: str) -> None:
        """Milvus asks for the old one, unless the caller is among its `superUsers`."""
        passwords = {"oldPassword": _encoded(old), "newPassword": _encoded(new)}
        await self._do("UpdateCredential", (old, new), username=name, **passwords)

    async def drop_user(self, name: str) -> None:
        await self._do("DeleteCredential", username=name)

    async def create_role(self, name: str) -> None:
        await self._do("CreateRole", entity={"name": name})

    async def drop_role(self, name: str) -> None:
        await self._do("DropRole", role_name=name)

    async def set_member(self, role: str, user: str, *, is_member: bool = True) -> None:
        action = milvus_pb.AddUserToRole if is_member else milvus_pb.RemoveUserFromRole
        await self._do("OperateUserRole", username=user, role_name=role, type=action)

    async def change(self, before: set[Grant], after: set[Grant]) -> None:
        """Grant and revoke the difference."""
        # Query by itself means SELECT. So it is granted last and revoked first, in case one fails.
        for each in sorted(after - before, key=lambda grant: (grant.privilege == QUERY, grant)):
            await self._operate(each, milvus_pb.Grant)
        for each in sorted(before - after, key=lambda grant: (grant.privilege != QUERY, grant)):
            await self._operate(each, milvus_pb.Revoke)

    async def all_grants(self) -> set[Grant]:
        return set(await self.grants(await self._members(), self._database))

    async def adjust(self, give: set[Grant], take: set[Grant]) -> None:
        """Make those of these changes that have not been made. It is safe to repeat."""
        roles = {each.role for each in give | take}.intersection(await self._members())
        before = set(await self.grants(roles, self._database))
        await self.change(before, before - take | {each for each in give if each.role in roles})

    async def move_grants(self, database: str, table: str | None, new_name: str | None) -> None:
        """Have all roles' grants follow a table to a new name, or go. No table means every one."""
        before = set(await self.grants(await self._members(), database))
        if table is None:  # only OperatePrivilegeV2 knows groups
            after = {each for each in before if each.database != database or each.is_group}
        else:
            after = after_renames(before, database, {table: new_name})
        await self.change(before, after)

    async def _members(self) -> dict[str, set[str]]:
        roles = await self._ask("SelectRole", new_request("SelectRole", include_user_info=True))
        return {each.role.name: {user.name for user in each.users} for each in roles.results}

    async def _operate(self, grant: Grant, action: int) -> None:
        entity = milvus_pb.GrantEntity(
            role={"name": grant.role},
            object={"name": grant.kind},
            object_name=grant.name,
            db_name=grant.database,
            grantor={"privilege": {"name": grant.privilege}},
        )
        await self._do("OperatePrivilege", entity=entity, type=action)

    async def _ask(self, method: str, request: Message) -> Message:
        return await self._transport.ask(method, request, self._database, TIMEOUT_SECONDS)

    async def _do(self, method: str, passwords: Iterable[str] = (), /, **fields: Any) -> None:
        request = new_request(method, **fields)
        try:
            await self._transport.call(method, request, self._database, TIMEOUT_SECONDS)
        except MilvusError as error:
            for password in filter(None, passwords):  # in case a release quotes the request
                error.message = error.message.replace(_encoded(password), "***")
                error.message = error.message.replace(password, "***")
            if error.in_doubt:
                raise outcome_unknown(error, method) from error
            raise


def _encoded(password: str) -> str:
    return b64encode(password.encode()).decode()
