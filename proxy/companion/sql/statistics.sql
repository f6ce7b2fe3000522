-- Milvus tells neither sizes nor activity, and the figures of its empty mirrors would mislead. So
-- they are NULL, but for what the companion does hold: temporary tables and its own catalog.

CREATE FUNCTION pg_catalog.pgmilvus_is_measured(relation oid) RETURNS bool LANGUAGE sql STABLE
RETURN relation < 16384 OR EXISTS (
    SELECT FROM pg_class WHERE oid = relation AND (relkind = 'v' OR relpersistence = 't'));

SET allow_system_table_mods = on;

DO $$
DECLARE
    form record;
    listing regclass;
BEGIN
    FOR form IN
        SELECT proname, oidvectortypes(proargtypes) AS types, pronargs, prorettype::regtype FROM pg_proc
        WHERE proname ~ '^pg_(table|indexes|(total_)?relation|database|tablespace)_size$'
            OR proname ~ '^pg_stat_get_(?!.*function|subscription)' AND proargtypes[0] = 'oid'::regtype
    LOOP
        EXECUTE format(
            'ALTER FUNCTION pg_catalog.%1$s(%2$s) RENAME TO pgmilvus_%1$s;
            CREATE FUNCTION pg_catalog.%1$s(%2$s) RETURNS %3$s LANGUAGE sql STRICT
            RETURN (SELECT CASE WHEN %5$s THEN figure END FROM pgmilvus_%1$s(%4$s) figure)',
            form.proname, form.types, form.prorettype, left('$1, $2', form.pronargs * 4 - 2),
            CASE WHEN form.proname ~ '_(db|database|tablespace)_' THEN 'false'
                ELSE 'pgmilvus_is_measured($1)' END);
    END LOOP;
    -- The views keep their rows, which tools join, and call the new functions.
    FOR listing IN
        SELECT oid FROM pg_class WHERE relkind = 'v' AND pg_get_viewdef(oid) ~ 'pgmilvus_pg_stat_'
    LOOP
        EXECUTE format('CREATE OR REPLACE VIEW pg_catalog.%s AS %s',
            listing, replace(pg_get_viewdef(listing), 'pgmilvus_', ''));
    END LOOP;
    -- Those about the whole server have none.
    FOR listing IN
        SELECT oid FROM pg_class WHERE relname ~ '^pg_stat_(archiver|bgwriter|checkpointer|io|slru|wal)$'
    LOOP
        EXECUTE format('CREATE OR REPLACE VIEW pg_catalog.%s AS %s LIMIT 0',
            listing, rtrim(pg_get_viewdef(listing), ';'));
    END LOOP;
END $$;

RESET allow_system_table_mods;
