
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET client_min_messages = warning;

CREATE SCHEMA fairlock;

CREATE TYPE fairlock.op AS (
	kind "char",
	id uuid,
	token bigint,
	lease bigint,
	keep bigint,
	weight bigint,
	capacity bigint,
	label integer,
	former uuid
);

CREATE FUNCTION fairlock.apply(sender bigint, names bytea[], ends integer[], ops fairlock.op[], labels bytea[], leaving integer[], joining integer[], renewing integer[]) RETURNS bigint[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    AS $$
DECLARE
    -- For each key that is done, its last token.
    done bigint[] := array_fill(NULL::bigint, ARRAY[cardinality(names)]);
    r record;
    result bigint[] := '{}';
BEGIN
    -- This locks every key's row, changed or not, and in byte order: so batches never deadlock.
    FOR r IN
        INSERT INTO "fairlock".keys AS k (
            key, last_token, capacity, size, used, sweep_at,
            lone_id, lone_client, lone_joined, lone_label, replaces, turn)
        SELECT name, now, coalesce((j).capacity, 0), ((j).id IS NOT NULL)::integer, coalesce((j).weight, 0),
            now + coalesce((j).lease, 0), (j).id, sender, now, labels[(j).label], l, n
        FROM (
            SELECT n, names[n] AS name, ops[joining[n]] AS j, (ops[leaving[n]]).id AS l, "fairlock".micros() AS now
            FROM generate_series(1, cardinality(names)) n
        ) batch
        ON CONFLICT (key) DO UPDATE SET
            last_token = greatest(k.last_token + 1, excluded.last_token), capacity = excluded.capacity,
            size = excluded.size, used = excluded.used, sweep_at = excluded.sweep_at,
            lone_id = excluded.lone_id, lone_client = sender, lone_joined = excluded.lone_joined,
            lone_label = excluded.lone_label, turn = excluded.turn
        WHERE k.lone_id = excluded.replaces OR (k.size = 0 AND excluded.size = 1)
        RETURNING turn, last_token
    LOOP
        IF leaving[r.turn] > 0 OR joining[r.turn] > 0 THEN
            done[r.turn] := r.last_token;
        END IF;
    END LOOP;

    IF 0 < ANY (renewing) THEN
        FOR r IN
            UPDATE "fairlock".keys k SET sweep_at = greatest(sweep_at, now + (op).lease)
            FROM (
                SELECT n, names[n] AS name, ops[renewing[n]] AS op, "fairlock".micros() AS now
                FROM generate_series(1, cardinality(names)) n WHERE renewing[n] > 0
            ) batch
            WHERE key = name AND lone_id = (op).id AND last_token = (op).token AND sweep_at > now
            RETURNING n, last_token
        LOOP
            done[r.n] := r.last_token;
        END LOOP;
    END IF;

    FOR n IN 1 .. cardinality(names) LOOP
        IF done[n] IS NULL THEN
            result := result || "fairlock".apply_key(sender, names[n], ops[coalesce(ends[n - 1], 0) + 1 : ends[n]], labels);
            CONTINUE;
        END IF;
        IF leaving[n] > 0 THEN
            result := result || 3::bigint;
        END IF;
        IF joining[n] > 0 OR renewing[n] > 0 THEN
            result := result || 1::bigint;
            result := result || done[n];
        END IF;
    END LOOP;
    RETURN result;
END $$;

CREATE FUNCTION fairlock.apply_key(sender bigint, name bytea, ops fairlock.op[], labels bytea[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    now constant bigint := "fairlock".micros();
    k "fairlock".keys;
    t record;
    op "fairlock".op;
    -- Tickets above this token joined in this call, and hear of their grant in its result.
    known_to bigint;
    -- Whether a waiter may have become grantable, and whether a ticket has left or was renamed.
    freed boolean := false;
    moved boolean := false;
    -- For each operation: its code, where 2 stands for any ticket in the queue, and its values.
    codes integer[];
    tokens bigint[];
    follows bigint[];
    places bigint[];
    result bigint[] := '{}';
BEGIN
    SELECT * INTO STRICT k FROM "fairlock".keys WHERE key = name;
    known_to := k.last_token;
    IF k.lone_id IS NOT NULL THEN
        INSERT INTO "fairlock".tickets (key, token, id, client, weight, joined, deadline, label)
        VALUES (name, k.last_token, k.lone_id, k.lone_client, k.used, k.lone_joined, k.sweep_at, k.lone_label);
        k.granted_to := k.last_token;
    END IF;

    -- A sweep sets sweep_at most of a lease ahead, so among like leases it is rare beside renewals.
    IF k.size > 0 AND k.sweep_at <= now THEN
        DELETE FROM "fairlock".tickets WHERE key = name AND deadline <= now;
        SELECT count(*), count(*) FILTER (WHERE token > k.granted_to),
            coalesce(sum(weight) FILTER (WHERE token <= k.granted_to), 0), coalesce(min(deadline), now)
        INTO k.size, k.waiters, k.used, k.sweep_at FROM "fairlock".tickets WHERE key = name;
        freed := true;
    END IF;

    -- One turn more than there are operations, for the last round of grants.
    FOR i IN 1 .. cardinality(ops) + 1 LOOP
        op := ops[i];
        IF freed AND (op.kind IS NULL OR op.kind = 't') THEN
            WHILE k.waiters > 0 AND k.used < k.capacity LOOP
                SELECT token, id, client, weight INTO STRICT t FROM "fairlock".tickets
                WHERE key = name AND token > k.granted_to ORDER BY token LIMIT 1;
                EXIT WHEN k.used + t.weight > k.capacity;
                k.granted_to := t.token;
                k.used := k.used + t.weight;
                k.waiters := k.waiters - 1;
                IF t.token <= known_to THEN
                    PERFORM "fairlock".wake(t.client, 'granted', t.id, t.token);
                END IF;
            END LOOP;
            freed := false;
            moved := true;
        END IF;
        EXIT WHEN op.kind IS NULL;

        IF op.kind = 'l' THEN
            DELETE FROM "fairlock".tickets
            WHERE id = op.id AND key = name AND token = coalesce(op.token, token) AND kept_until <= now
            RETURNING token, weight INTO t;
            IF FOUND THEN
                k.size := k.size - 1;
                IF t.token <= k.granted_to THEN
                    k.used := k.used - t.weight;
                ELSE
                    k.waiters := k.waiters - 1;
                END IF;
                freed := true;
            ELSE
                -- Within its minimum hold a ticket stays, under an id that no client has.
                UPDATE "fairlock".tickets SET id = lpad(to_hex(token), 32, '0')::uuid, deadline = kept_until
                WHERE id = op.id AND key = name AND token = coalesce(op.token, token)
                RETURNING deadline INTO t;
                IF FOUND THEN
                    k.sweep_at := least(k.sweep_at, t.deadline);
                    k.unannounced_until := greatest(k.unannounced_until, t.deadline);
                    moved := true;
                END IF;
            END IF;
            codes[i] := CASE WHEN FOUND THEN 3 ELSE 4 END;
            CONTINUE;
        ELSIF op.kind = 'v' THEN
            UPDATE "fairlock".tickets SET revoked = true WHERE key = name AND token = op.token
            RETURNING id, client INTO t;
            codes[i] := CASE WHEN FOUND THEN 3 ELSE 4 END;
            IF FOUND THEN
                PERFORM "fairlock".wake(t.client, 'revoked', t.id, op.token);
            END IF;
            CONTINUE;
        ELSIF op.kind = 'x' THEN
            UPDATE "fairlock".tickets
            SET id = op.id, client = sender, deadline = greatest(kept_until, now + op.lease)
            WHERE key = name AND token = op.token AND id = op.former AND NOT revoked
                AND NOT EXISTS (SELECT FROM "fairlock".tickets WHERE id = op.id AND key = name)
            RETURNING deadline INTO t;
            IF FOUND THEN
                k.sweep_at := least(k.sweep_at, t.deadline);
                k.unannounced_until := greatest(k.unannounced_until, t.deadline);
                moved := true;
            END IF;
        ELSIF op.kind IN ('j', 't') THEN
            IF k.size > 0 AND k.capacity <> op.capacity THEN
                codes[i] := 7;
                tokens[i] := k.capacity;
                CONTINUE;
            END IF;
            k.capacity := op.capacity;
            IF op.kind = 't' AND (k.waiters > 0 OR k.used + op.weight > k.capacity) THEN
                codes[i] := 6;
            ELSIF k.size >= 100000 THEN
                codes[i] := 8;
            ELSE
                tokens[i] := greatest(k.last_token + 1, now);
                INSERT INTO "fairlock".tickets (key, token, id, client, weight, joined, deadline, label)
                VALUES (name, tokens[i], op.id, sender, op.weight, now, now + op.lease, labels[op.label])
                ON CONFLICT (id, key) DO NOTHING;
                IF FOUND THEN
                    codes[i] := 2;
                    follows[i] := k.last_token;
                    places[i] := k.waiters;
                    k.last_token := tokens[i];
                    k.sweep_at := least(CASE WHEN k.size > 0 THEN k.sweep_at END, now + op.lease);
                    k.size := k.size + 1;
                    IF k.waiters = 0 AND k.used + op.weight <= k.capacity THEN
                        k.granted_to := k.last_token;
                        k.used := k.used + op.weight;
                    ELSE
                        k.waiters := k.waiters + 1;
                    END IF;
                    CONTINUE;
                END IF;
            END IF;
        END IF;

        -- What is left is a renewal or a check: a repeated join or transfer renews its ticket too.
        IF op.kind <> 'c' THEN
            UPDATE "fairlock".tickets SET
                deadline = greatest(deadline, now + op.lease),
                kept_until = CASE WHEN kept_until = 0 AND op.keep > 0 THEN now + op.keep ELSE kept_until END,
                client = CASE WHEN op.kind IN ('j', 't') THEN sender ELSE client END
            WHERE id = op.id AND key = name AND token = coalesce(op.token, token) AND NOT revoked
            RETURNING token INTO t;
            IF FOUND THEN
                codes[i] := 2;
                tokens[i] := t.token;
                CONTINUE;
            END IF;
        END IF;
        SELECT token, revoked INTO t FROM "fairlock".tickets
        WHERE id = op.id AND key = name AND token = coalesce(op.token, token);
        IF NOT FOUND AND op.kind = 'x' THEN
            SELECT token, revoked INTO t FROM "fairlock".tickets
            WHERE key = name AND token = op.token AND id = op.former AND revoked;
        END IF;
        codes[i] := CASE WHEN NOT FOUND THEN coalesce(codes[i], 4) WHEN t.revoked THEN 5 ELSE 2 END;
        tokens[i] := t.token;
    END LOOP;

    IF moved AND k.unannounced_until > now AND k.waiters > 0 THEN
        PERFORM "fairlock".wake(client, 'recheck', id, token) FROM (
            SELECT * FROM "fairlock".tickets WHERE key = name AND token > k.granted_to ORDER BY token LIMIT 1
        ) next;
    END IF;
    IF k.size = 0 THEN
        k.sweep_at := now;
    END IF;
    UPDATE "fairlock".keys SET
        last_token = k.last_token, capacity = k.capacity, size = k.size, waiters = k.waiters,
        used = k.used, granted_to = k.granted_to, sweep_at = k.sweep_at,
        unannounced_until = k.unannounced_until, lone_id = NULL, lone_label = NULL
    WHERE key = name AND (last_token, size, used, granted_to, sweep_at, unannounced_until, lone_id IS NULL)
        <> (k.last_token, k.size, k.used, k.granted_to, k.sweep_at, k.unannounced_until, true);

    FOR i IN 1 .. cardinality(ops) LOOP
        IF codes[i] = 2 AND tokens[i] <= k.granted_to THEN
            result := result || ARRAY[1, tokens[i]];
        ELSIF codes[i] = 2 THEN
            -- Only a check is part of polling, which is all that the place is for.
            IF (ops[i]).kind = 'c' THEN
                places[i] := count(*) FROM (
                    SELECT FROM "fairlock".tickets
                    WHERE key = name AND token > k.granted_to AND token < tokens[i] LIMIT 16
                ) ahead;
            END IF;
            result := result || ARRAY[2, tokens[i], coalesce(follows[i], 0),
                least(coalesce(places[i], 1), k.waiters - 1, 16), greatest(k.sweep_at - now, 0)];
        ELSIF codes[i] = 7 THEN
            result := result || ARRAY[7, tokens[i]];
        ELSE
            result := result || codes[i]::bigint;
        END IF;
    END LOOP;
    RETURN result;
END $$;

CREATE FUNCTION fairlock.flush() RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'fairlock', 'pg_temp'
    AS $$ BEGIN PERFORM pg_catalog.setval('flushes', 1); END $$;

CREATE FUNCTION fairlock.micros() RETURNS bigint
    LANGUAGE sql
    AS $$ SELECT (pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) * 1e6)::bigint $$;

CREATE FUNCTION fairlock.tidy(most integer, continues boolean) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    idle_since constant bigint := "fairlock".micros() - 10000000;
    idle bytea[];
BEGIN
    UPDATE "fairlock".format SET tidied_at = "fairlock".micros()
    WHERE ctid IN (SELECT ctid FROM "fairlock".format WHERE tidied_at < idle_since FOR UPDATE SKIP LOCKED);
    IF NOT FOUND AND NOT continues THEN
        RETURN 0;
    END IF;
    idle := ARRAY(
        SELECT key FROM "fairlock".keys k
        WHERE greatest(sweep_at, last_token) < idle_since
            AND NOT EXISTS (SELECT FROM "fairlock".tickets t WHERE t.key = k.key AND deadline >= idle_since)
        LIMIT most FOR UPDATE SKIP LOCKED);
    -- The rows are locked now, so this statement sees a renewal that the last one could miss.
    DELETE FROM "fairlock".tickets WHERE key = ANY (idle) AND deadline < idle_since
        AND key NOT IN (SELECT key FROM "fairlock".tickets WHERE key = ANY (idle) AND deadline >= idle_since);
    DELETE FROM "fairlock".keys k
    WHERE key = ANY (idle) AND NOT EXISTS (SELECT FROM "fairlock".tickets t WHERE t.key = k.key);
    RETURN cardinality(idle);
END $$;

CREATE FUNCTION fairlock.wake(client bigint, kind text, id uuid, token bigint) RETURNS void
    LANGUAGE sql
    AS $$
    SELECT pg_catalog.pg_notify('fairlock_' || client, kind || ' ' || replace(id::text, '-', '') || ' ' || token)
$$;

CREATE SEQUENCE fairlock.flushes
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

CREATE TABLE fairlock.format (
    version integer NOT NULL,
    tidied_at bigint NOT NULL
);

CREATE TABLE fairlock.keys (
    key bytea NOT NULL,
    last_token bigint NOT NULL,
    capacity bigint NOT NULL,
    size integer NOT NULL,
    waiters integer DEFAULT 0 NOT NULL,
    used bigint NOT NULL,
    granted_to bigint DEFAULT 0 NOT NULL,
    sweep_at bigint NOT NULL,
    unannounced_until bigint DEFAULT 0 NOT NULL,
    lone_id uuid,
    lone_client bigint,
    lone_joined bigint,
    lone_label bytea,
    replaces uuid,
    turn integer
)
WITH (fillfactor='50');

CREATE TABLE fairlock.tickets (
    token bigint NOT NULL,
    client bigint NOT NULL,
    weight bigint NOT NULL,
    joined bigint NOT NULL,
    deadline bigint NOT NULL,
    kept_until bigint DEFAULT 0 NOT NULL,
    id uuid NOT NULL,
    revoked boolean DEFAULT false NOT NULL,
    key bytea NOT NULL,
    label bytea NOT NULL
)
WITH (fillfactor='70');

CREATE VIEW fairlock.queues AS
 SELECT tickets.key,
    keys.capacity,
    tickets.token,
    tickets.id,
    tickets.client,
    tickets.weight,
    tickets.joined,
    tickets.deadline,
    tickets.kept_until,
    tickets.revoked,
    tickets.label
   FROM (fairlock.tickets
     JOIN fairlock.keys USING (key))
UNION ALL
 SELECT keys.key,
    keys.capacity,
    keys.last_token AS token,
    keys.lone_id AS id,
    keys.lone_client AS client,
    keys.used AS weight,
    keys.lone_joined AS joined,
    keys.sweep_at AS deadline,
    0 AS kept_until,
    false AS revoked,
    keys.lone_label AS label
   FROM fairlock.keys
  WHERE (keys.lone_id IS NOT NULL);

INSERT INTO fairlock.format (version, tidied_at) VALUES (1, 4102444813212536);

INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\xc3a95c2722f09f9492207b617d3a62', 4102444813217252, 2147483647, 1, 0, 2147483647, 0, 4102448413217252, 0, 'dd5fbd6f-b0a4-3965-0000-000000000001', 7698742226538462160, 4102444813217252, '\x766d20333134303520c3a95c2722f09f9492207b617d3a62', NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x6c696e65', 4102444813251845, 2147483647, 3, 2, 2147483647, 4102444813219113, 4102448413219113, 0, NULL, 7698742226538462160, 4102444813219113, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x646574616368656420c3a95c2722f09f9492207b617d3a62', 4102444813270269, 2147483647, 1, 0, 2147483647, 4102444813270269, 4102448413270269, 4102459213271225, NULL, 7698742226538462160, 4102444813270269, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x6b657074', 4102444813272053, 2147483647, 1, 0, 2147483647, 4102444813272053, 4102448413272053, 4102459213274900, NULL, 7698742226538462160, 4102444813272053, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x7265766f6b6564', 4102444813275712, 2147483647, 1, 0, 2147483647, 4102444813275712, 4102448413275712, 4102459213276346, NULL, 7698742226538462160, 4102444813275712, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x6e616d6564', 4102444813277403, 2147483647, 1, 0, 2147483647, 4102444813277403, 4102448413277403, 4102459213279900, NULL, 7698742226538462160, 4102444813277403, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x7175657565', 4102444813294620, 2147483647, 3, 2, 2147483647, 4102444813263704, 4102448413263704, 4102459213266365, NULL, 7698742226538462160, 4102444813263704, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x72656164657273', 4102444813296269, 2147483647, 2, 0, 2, 4102444813296269, 4102448413280681, 4102459213282163, NULL, 7698742226538462160, 4102444813280681, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x73656d6170686f7265', 4102444813297216, 5, 2, 0, 3, 4102444813297216, 4102448413283010, 4102459213284138, NULL, 7698742226538462160, 4102444813283010, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x6f776e65726c657373', 4102444813300420, 2147483647, 1, 0, 2147483647, 4102444813300420, 4102448413300420, 4102455613301137, NULL, 7698742226538462160, 4102444813300420, NULL, NULL, 1);
INSERT INTO fairlock.keys (key, last_token, capacity, size, waiters, used, granted_to, sweep_at, unannounced_until, lone_id, lone_client, lone_joined, lone_label, replaces, turn) VALUES ('\x69646c65', 4102444813304787, 0, 0, 0, 0, 0, 4102444813304787, 0, NULL, 7698742226538462160, 4102444813304787, NULL, NULL, 1);

INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813219113, 7698742226538462160, 2147483647, 4102444813219113, 4102448413219113, 0, 'dd5fbd6f-b0a4-3968-0000-000000000004', false, '\x6c696e65', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813238475, 7698742226538462160, 2147483647, 4102444813238475, 4102452013238475, 0, 'dd5fbd6f-b0a4-396b-0000-000000000007', false, '\x6c696e65', '\x766d203331343035207365636f6e64');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813251845, 7698742226538462160, 2147483647, 4102444813251845, 4102448413251845, 0, 'dd5fbd6f-b0a4-3971-0000-00000000000d', false, '\x6c696e65', '\x766d203331343035207468697264');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813263704, 7698742226538462160, 2147483647, 4102444813263704, 4102459213266365, 0, 'dd5fbd6f-b0a4-3976-0000-000000000010', false, '\x7175657565', '\x766d203331343035206465706c6f79203431');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813270269, 7698742226538462160, 2147483647, 4102444813270269, 4102459213271225, 0, 'dd5fbd6f-b0a4-397d-0000-000000000017', false, '\x646574616368656420c3a95c2722f09f9492207b617d3a62', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813272053, 7698742226538462160, 2147483647, 4102444813272053, 4102459213274900, 4102455613273193, 'dd5fbd6f-b0a4-3987-0000-00000000001e', false, '\x6b657074', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813277403, 7698742226538462160, 2147483647, 4102444813277403, 4102459213279900, 0, '0d2572a2-e956-e646-f290-98c216413e2c', false, '\x6e616d6564', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813280681, 7698742226538462160, 1, 4102444813280681, 4102459213282163, 0, '1c075dd1-2234-8c5d-e602-50e26da15213', false, '\x72656164657273', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813283010, 7698742226538462160, 2, 4102444813283010, 4102459213284138, 0, '2bdeb478-1423-411e-9423-0a55310a9e11', false, '\x73656d6170686f7265', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813285799, 7698742226538462160, 2147483647, 4102444813285799, 4102448413285799, 0, '8ab98cfa-15d6-50a3-9484-912f88a5ca5b', false, '\x7175657565', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813294620, 7698742226538462160, 1, 4102444813294620, 4102448413294620, 0, 'dd5fbd6f-b0a4-39bb-0000-000000000057', false, '\x7175657565', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813296269, 7698742226538462160, 1, 4102444813296269, 4102448413296269, 0, 'dd5fbd6f-b0a4-39bf-0000-00000000005b', false, '\x72656164657273', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813297216, 7698742226538462160, 1, 4102444813297216, 4102448413297216, 0, 'dd5fbd6f-b0a4-39c2-0000-00000000005e', false, '\x73656d6170686f7265', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813275712, 7698742226538462160, 2147483647, 4102444813275712, 4102459213276346, 0, 'dd5fbd6f-b0a4-398e-0000-000000000028', true, '\x7265766f6b6564', '\x766d20333134303520');
INSERT INTO fairlock.tickets (token, client, weight, joined, deadline, kept_until, id, revoked, key, label) VALUES (4102444813300420, 7698742226538462160, 2147483647, 4102444813300420, 4102455613301137, 4102455613301137, '00000000-0000-0000-000e-9326ddceb2c4', false, '\x6f776e65726c657373', '\x766d20333134303520');

SELECT pg_catalog.setval('fairlock.flushes', 1, true);

ALTER TABLE ONLY fairlock.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (key);

ALTER TABLE ONLY fairlock.tickets
    ADD CONSTRAINT tickets_id_key_key UNIQUE (id, key);

ALTER TABLE ONLY fairlock.tickets
    ADD CONSTRAINT tickets_pkey PRIMARY KEY (key, token);

GRANT UPDATE ON SEQUENCE fairlock.flushes TO PUBLIC;

