-- fairlock's tables. Times are microseconds since 1970 on the server's clock.

CREATE TABLE {schema}.format (
    version integer NOT NULL,
    tidied_at bigint NOT NULL
);
INSERT INTO {schema}.format VALUES (1, 0);

-- One row for each key in recent use. Locking it is what puts a key's operations in order. No
-- column that changes is indexed and pages are kept half empty, so that updates stay cheap.
CREATE TABLE {schema}.keys (
    key bytea PRIMARY KEY,
    last_token bigint NOT NULL,
    capacity bigint NOT NULL,
    -- How many tickets the key has, and how many of them wait.
    size integer NOT NULL,
    waiters integer NOT NULL DEFAULT 0,
    -- The holders' total weight. They are the tickets up to the token granted_to.
    used bigint NOT NULL,
    granted_to bigint NOT NULL DEFAULT 0,
    -- No ticket's deadline is earlier. With no tickets: when the last one left.
    sweep_at bigint NOT NULL,
    -- Until when a renamed ticket may end sooner than the waiters were told. Meanwhile, whoever
    -- becomes next in line is asked to look again.
    unannounced_until bigint NOT NULL DEFAULT 0,
    -- An uncontended ticket is kept here and not in the tickets table. Its token is last_token,
    -- its weight is used, and its deadline is sweep_at.
    lone_id uuid,
    lone_client bigint,
    lone_joined bigint,
    lone_label bytea,
    -- Arguments of `apply`, which can reach its ON CONFLICT and RETURNING clauses only as columns.
    replaces uuid,
    turn integer
) WITH (fillfactor = 50);

CREATE TABLE {schema}.tickets (
    token bigint NOT NULL,
    client bigint NOT NULL,
    weight bigint NOT NULL,
    joined bigint NOT NULL,
    deadline bigint NOT NULL,
    kept_until bigint NOT NULL DEFAULT 0,
    id uuid NOT NULL,
    revoked boolean NOT NULL DEFAULT false,
    key bytea NOT NULL,
    label bytea NOT NULL,
    PRIMARY KEY (key, token),
    UNIQUE (id, key)
) WITH (fillfactor = 70);

CREATE FUNCTION {schema}.micros() RETURNS bigint LANGUAGE sql VOLATILE
AS $$ SELECT (pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) * 1e6)::bigint $$;

-- Writes to the log and locks no row, so that a durable commit of it flushes every earlier commit.
CREATE SEQUENCE {schema}.flushes;
GRANT UPDATE ON SEQUENCE {schema}.flushes TO PUBLIC;
CREATE FUNCTION {schema}.flush() RETURNS void LANGUAGE plpgsql SET search_path = {schema}, pg_temp
AS $$ BEGIN PERFORM pg_catalog.setval('flushes', 1); END $$;

-- Every ticket, wherever it is kept.
CREATE VIEW {schema}.queues AS
SELECT key, capacity, token, id, client, weight, joined, deadline, kept_until, revoked, label
FROM {schema}.tickets JOIN {schema}.keys USING (key)
UNION ALL
SELECT key, capacity, last_token, lone_id, lone_client, used, lone_joined, sweep_at, 0, false, lone_label
FROM {schema}.keys WHERE lone_id IS NOT NULL;

-- Removes up to `most` keys that have had no live ticket since `idle_since`, and gives their number.
-- A key's next token is the time, which by then is well past its last. Unless told that this
-- continues a round, it does nothing if another client has begun one since then.
CREATE FUNCTION {schema}.tidy(most integer, continues boolean) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    idle_since constant bigint := {schema}.micros() - {idle_micros};
    idle bytea[];
BEGIN
    UPDATE {schema}.format SET tidied_at = {schema}.micros()
    WHERE ctid IN (SELECT ctid FROM {schema}.format WHERE tidied_at < idle_since FOR UPDATE SKIP LOCKED);
    IF NOT FOUND AND NOT continues THEN
        RETURN 0;
    END IF;
    idle := ARRAY(
        SELECT key FROM {schema}.keys k
        WHERE greatest(sweep_at, last_token) < idle_since
            AND NOT EXISTS (SELECT FROM {schema}.tickets t WHERE t.key = k.key AND deadline >= idle_since)
        LIMIT most FOR UPDATE SKIP LOCKED);
    -- The rows are locked now, so this statement sees a renewal that the last one could miss.
    DELETE FROM {schema}.tickets WHERE key = ANY (idle) AND deadline < idle_since
        AND key NOT IN (SELECT key FROM {schema}.tickets WHERE key = ANY (idle) AND deadline >= idle_since);
    DELETE FROM {schema}.keys k
    WHERE key = ANY (idle) AND NOT EXISTS (SELECT FROM {schema}.tickets t WHERE t.key = k.key);
    RETURN cardinality(idle);
END $$;
