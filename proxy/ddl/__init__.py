"""Statements that define tables, indexes, views, databases, partitions and aliases."""

from proxy.ddl import immediate, indexes, tables, views
from proxy.ddl.immediate import prepare_vacuum
from proxy.ddl.steps import definition
from proxy.errors import cannot_keep
from proxy.session import sequences
from proxy.session.context import Context
from proxy.session.prepared import Prepared, Routes
from sqlparse_ext import ddl
from sqlparse_ext import milvus_commands as milvus
from sqlparse_ext.ddl import CreateView, DropView, Vacuum
from sqlparse_ext.statements import Statement


async def _refuse(
    context: Context, statement: Statement, command: ddl.Refused, oids: tuple[int, ...]
) -> Prepared:
    raise cannot_keep(f"{command.clause} is not supported", command.position, command.hint)


async def _maintain(
    context: Context, statement: Statement, command: milvus.Maintain, oids: tuple[int, ...]
) -> Prepared:
    route = definition(f"{command.verb} TABLE", immediate.maintain)
    return await route(context, statement, command, oids)


ROUTES: Routes = {
    ddl.Refused: _refuse,
    ddl.CreateTable: definition("CREATE TABLE", tables.create),
    ddl.DropTable: definition("DROP TABLE", tables.drop),
    ddl.Truncate: definition("TRUNCATE TABLE", tables.truncate),
    ddl.RenameTable: definition("ALTER TABLE", tables.rename),
    ddl.AddColumn: definition("ALTER TABLE", tables.add_column),
    ddl.Comment: definition("COMMENT", tables.comment),
    ddl.CreateIndex: definition("CREATE INDEX", indexes.create),
    ddl.DropIndex: definition("DROP INDEX", indexes.drop),
    ddl.Reindex: definition("REINDEX", indexes.reindex),
    ddl.RestartSequence: definition("ALTER SEQUENCE", sequences.restart),
    CreateView: definition("CREATE VIEW", views.create_view),
    DropView: definition("DROP VIEW", views.drop_view),
    Vacuum: prepare_vacuum,
    ddl.CreateExtension: definition("CREATE EXTENSION", immediate.create_extension),
    ddl.CreateDatabase: definition("CREATE DATABASE", immediate.create_database),
    ddl.DropDatabase: definition("DROP DATABASE", immediate.drop_database),
    milvus.CreatePartition: definition("CREATE PARTITION", immediate.create_partition),
    milvus.DropPartition: definition("DROP PARTITION", immediate.drop_partition),
    milvus.CreateAlias: definition("CREATE ALIAS", immediate.create_alias),
    milvus.DropAlias: definition("DROP ALIAS", immediate.drop_alias),
    milvus.Maintain: _maintain,
    milvus.ShowCreateTable: immediate.show_create_table,
    milvus.ShowPartitions: immediate.show_partitions,
}
