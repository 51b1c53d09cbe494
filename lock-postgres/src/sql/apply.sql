-- One operation. `keep` is a renewal's minimum hold, and `former` the id that a transfer is from.
CREATE TYPE {schema}.op AS (
    kind "char", id uuid, token bigint, lease bigint, keep bigint,
    weight bigint, capacity bigint, label integer, former uuid
);

CREATE FUNCTION {schema}.wake(client bigint, kind text, id uuid, token bigint) RETURNS void
LANGUAGE sql VOLATILE AS $$
    SELECT pg_catalog.pg_notify('fairlock_' || client, kind || ' ' || replace(id::text, '-', '') || ' ' || token)
$$;

-- Applies one key's operations. The caller has locked its row. The result has each outcome's
-- code and values in turn, as lock-core's `Outcome::read` takes them.
CREATE FUNCTION {schema}.apply_key(sender bigint, name bytea, ops {schema}.op[], labels bytea[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    now constant bigint := {schema}.micros();
    k {schema}.keys;
    t record;
    op {schema}.op;
    -- Tickets above this token joined in this call, so the reply tells of their grant.
    known_to bigint;
    -- Whether a waiter may have become grantable, and whether a ticket has left or was renamed.
    freed boolean := false;
    moved boolean := false;
    -- For each operation: its code, where waiting stands for any ticket in the queue, and its values.
    codes integer[];
    tokens bigint[];
    follows bigint[];
    -- How many tickets this call has appended, in all and before each operation that appended one.
    appended integer := 0;
    appended_before integer[];
    first_waiter bigint;
    place bigint;
    result bigint[] := '{}';
BEGIN
    SELECT * INTO STRICT k FROM {schema}.keys WHERE key = name;
    known_to := k.last_token;
    IF k.lone_id IS NOT NULL THEN
        INSERT INTO {schema}.tickets (key, token, id, client, weight, joined, deadline, label)
        VALUES (name, k.last_token, k.lone_id, k.lone_client, k.used, k.lone_joined, k.sweep_at, k.lone_label);
        k.granted_to := k.last_token;
    END IF;

    -- A sweep sets sweep_at most of a lease ahead, so among like leases it is rare beside renewals.
    IF k.size > 0 AND k.sweep_at <= now THEN
        DELETE FROM {schema}.tickets WHERE key = name AND deadline <= now;
        SELECT count(*), count(*) FILTER (WHERE token > k.granted_to),
            coalesce(sum(weight) FILTER (WHERE token <= k.granted_to), 0), coalesce(min(deadline), now)
        INTO k.size, k.waiters, k.used, k.sweep_at FROM {schema}.tickets WHERE key = name;
        freed := true;
    END IF;

    -- One turn more than there are operations, for the last round of grants.
    FOR i IN 1 .. cardinality(ops) + 1 LOOP
        op := ops[i];
        IF freed AND (op.kind IS NULL OR op.kind = '{TRY}') THEN
            WHILE k.waiters > 0 AND k.used < k.capacity LOOP
                SELECT token, id, client, weight INTO STRICT t FROM {schema}.tickets
                WHERE key = name AND token > k.granted_to ORDER BY token LIMIT 1;
                EXIT WHEN k.used + t.weight > k.capacity;
                k.granted_to := t.token;
                k.used := k.used + t.weight;
                k.waiters := k.waiters - 1;
                IF t.token <= known_to THEN
                    PERFORM {schema}.wake(t.client, 'granted', t.id, t.token);
                END IF;
            END LOOP;
            freed := false;
            moved := true;
        END IF;
        EXIT WHEN op.kind IS NULL;

        IF op.kind = '{LEAVE}' THEN
            DELETE FROM {schema}.tickets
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
                UPDATE {schema}.tickets
                SET id = lpad(to_hex(token), 32, '0')::uuid, client = sender, deadline = kept_until
                WHERE id = op.id AND key = name AND token = coalesce(op.token, token)
                RETURNING deadline INTO t;
                IF FOUND THEN
                    k.sweep_at := least(k.sweep_at, t.deadline);
                    k.unannounced_until := greatest(k.unannounced_until, t.deadline);
                    moved := true;
                END IF;
            END IF;
            codes[i] := CASE WHEN FOUND THEN {DONE} ELSE {GONE} END;
            CONTINUE;
        ELSIF op.kind = '{REVOKE}' THEN
            UPDATE {schema}.tickets SET revoked = true WHERE key = name AND token = op.token
            RETURNING id, client INTO t;
            codes[i] := CASE WHEN FOUND THEN {DONE} ELSE {GONE} END;
            IF FOUND THEN
                PERFORM {schema}.wake(t.client, 'revoked', t.id, op.token);
            END IF;
            CONTINUE;
        ELSIF op.kind = '{TRANSFER}' THEN
            UPDATE {schema}.tickets
            SET id = op.id, client = sender, deadline = greatest(kept_until, now + op.lease)
            WHERE key = name AND token = op.token AND id = op.former AND NOT revoked
                AND NOT EXISTS (SELECT FROM {schema}.tickets WHERE id = op.id AND key = name)
            RETURNING deadline INTO t;
            IF FOUND THEN
                k.sweep_at := least(k.sweep_at, t.deadline);
                k.unannounced_until := greatest(k.unannounced_until, t.deadline);
                moved := true;
            END IF;
        ELSIF op.kind IN ('{JOIN}', '{TRY}') THEN
            IF k.size > 0 AND k.capacity <> op.capacity THEN
                codes[i] := {OTHER_CAPACITY};
                tokens[i] := k.capacity;
                CONTINUE;
            END IF;
            k.capacity := op.capacity;
            IF op.kind = '{TRY}' AND (k.waiters > 0 OR k.used + op.weight > k.capacity) THEN
                codes[i] := {BUSY};
            ELSIF k.size >= {queue_limit} THEN
                codes[i] := {FULL};
            ELSE
                tokens[i] := greatest(k.last_token + 1, now);
                INSERT INTO {schema}.tickets (key, token, id, client, weight, joined, deadline, label)
                VALUES (name, tokens[i], op.id, sender, op.weight, now, now + op.lease, labels[op.label])
                ON CONFLICT (id, key) DO NOTHING;
                IF FOUND THEN
                    codes[i] := {WAITING};
                    follows[i] := k.last_token;
                    appended_before[i] := appended;
                    appended := appended + 1;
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
        IF op.kind <> '{CHECK}' THEN
            UPDATE {schema}.tickets SET
                deadline = greatest(deadline, now + op.lease),
                kept_until = CASE WHEN kept_until = 0 AND op.keep > 0 THEN now + op.keep ELSE kept_until END,
                client = CASE WHEN op.kind IN ('{JOIN}', '{TRY}') THEN sender ELSE client END
            WHERE id = op.id AND key = name AND token = coalesce(op.token, token) AND NOT revoked
            RETURNING token INTO t;
            IF FOUND THEN
                codes[i] := {WAITING};
                tokens[i] := t.token;
                CONTINUE;
            END IF;
        END IF;
        SELECT token, revoked INTO t FROM {schema}.tickets
        WHERE id = op.id AND key = name AND token = coalesce(op.token, token);
        IF NOT FOUND AND op.kind = '{TRANSFER}' THEN
            SELECT token, revoked INTO t FROM {schema}.tickets
            WHERE key = name AND token = op.token AND id = op.former AND revoked
                AND NOT EXISTS (SELECT FROM {schema}.tickets WHERE id = op.id AND key = name);
        END IF;
        codes[i] := CASE
            WHEN NOT FOUND THEN coalesce(codes[i], {GONE}) WHEN t.revoked THEN {REVOKED} ELSE {WAITING}
        END;
        tokens[i] := t.token;
    END LOOP;

    IF moved AND k.unannounced_until > now AND k.waiters > 0 THEN
        PERFORM {schema}.wake(client, 'recheck', id, token) FROM (
            SELECT * FROM {schema}.tickets WHERE key = name AND token > k.granted_to ORDER BY token LIMIT 1
        ) next;
    END IF;
    IF k.size = 0 THEN
        k.sweep_at := now;
    END IF;
    UPDATE {schema}.keys SET
        last_token = k.last_token, capacity = k.capacity, size = k.size, waiters = k.waiters,
        used = k.used, granted_to = k.granted_to, sweep_at = k.sweep_at,
        unannounced_until = k.unannounced_until, lone_id = NULL, lone_label = NULL
    WHERE key = name AND (last_token, size, used, granted_to, sweep_at, unannounced_until, lone_id IS NULL)
        <> (k.last_token, k.size, k.used, k.granted_to, k.sweep_at, k.unannounced_until, true);

    FOR i IN 1 .. cardinality(ops) LOOP
        IF codes[i] = {WAITING} AND tokens[i] <= k.granted_to THEN
            result := result || ARRAY[{GRANTED}, tokens[i]];
        ELSIF codes[i] = {WAITING} THEN
            -- The place only paces polling, so only a check counts. The rest give a lower bound.
            IF k.waiters <= 1 THEN
                place := 0;
            ELSIF appended_before[i] IS NOT NULL THEN
                place := greatest(k.waiters - (appended - appended_before[i]), 0);
            ELSIF (ops[i]).kind = '{CHECK}' THEN
                place := count(*) FROM (
                    SELECT FROM {schema}.tickets
                    WHERE key = name AND token > k.granted_to AND token < tokens[i] LIMIT {far}
                ) ahead;
            ELSE
                IF first_waiter IS NULL THEN
                    SELECT token INTO first_waiter FROM {schema}.tickets
                    WHERE key = name AND token > k.granted_to ORDER BY token LIMIT 1;
                END IF;
                place := (tokens[i] > first_waiter)::integer;
            END IF;
            result := result || ARRAY[{WAITING}, tokens[i], coalesce(follows[i], 0),
                least(place, {far}), greatest(k.sweep_at - now, 0)];
        ELSIF codes[i] = {OTHER_CAPACITY} THEN
            result := result || ARRAY[{OTHER_CAPACITY}, tokens[i]];
        ELSE
            result := result || codes[i]::bigint;
        END IF;
    END LOOP;
    RETURN result;
END $$;

-- Applies a batch. `names` are its keys in byte order, and key n has the operations up to ends[n].
--
-- Most keys have at most one ticket, and the client describes the usual steps on those once more,
-- so that one statement does them for the whole batch: `leaving` and `joining` are the positions
-- in `ops` of a key's leave and join if it has nothing else, and `renewing` that of a sole renewal.
-- Each is 0 where it does not apply.
CREATE FUNCTION {schema}.apply(
    sender bigint, names bytea[], ends integer[], ops {schema}.op[], labels bytea[],
    leaving integer[], joining integer[], renewing integer[]
) RETURNS bigint[] LANGUAGE plpgsql
-- These tables can grow a thousandfold between two ANALYZEs, so the plans must not depend on size.
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
DECLARE
    -- For each key that is done, its last token.
    done bigint[] := array_fill(NULL::bigint, ARRAY[cardinality(names)]);
    -- For each key that is done, whether its leave found no live ticket.
    gone boolean[];
    r record;
    result bigint[] := '{}';
BEGIN
    -- This locks every key's row, changed or not, and in byte order: so batches never deadlock.
    FOR r IN
        INSERT INTO {schema}.keys AS k (
            key, last_token, capacity, size, used, sweep_at,
            lone_id, lone_client, lone_joined, lone_label, replaces, turn)
        SELECT name, now, coalesce((j).capacity, 0), ((j).id IS NOT NULL)::integer, coalesce((j).weight, 0),
            now + coalesce((j).lease, 0), (j).id, sender, now, labels[(j).label], l, n
        FROM (
            SELECT n, names[n] AS name, ops[joining[n]] AS j, (ops[leaving[n]]).id AS l, {schema}.micros() AS now
            FROM generate_series(1, cardinality(names)) n
        ) batch
        ON CONFLICT (key) DO UPDATE SET
            last_token = greatest(k.last_token + 1, excluded.last_token), capacity = excluded.capacity,
            size = excluded.size, used = excluded.used, sweep_at = excluded.sweep_at,
            lone_id = excluded.lone_id, lone_client = sender, lone_joined = excluded.lone_joined,
            lone_label = excluded.lone_label, turn = excluded.turn,
            -- As in a new row, this stays set if there is no such ticket, or it has expired.
            replaces = CASE WHEN k.size = 0 OR k.sweep_at <= excluded.lone_joined THEN excluded.replaces END
        WHERE k.lone_id = excluded.replaces OR (k.size = 0 AND excluded.size = 1)
        RETURNING turn, replaces, CASE WHEN leaving[turn] > 0 OR joining[turn] > 0 THEN last_token END AS token
    LOOP
        done[r.turn] := r.token;
        IF r.replaces IS NOT NULL THEN
            gone[r.turn] := true;
        END IF;
    END LOOP;

    IF 0 < ANY (renewing) THEN
        FOR r IN
            UPDATE {schema}.keys k SET sweep_at = greatest(sweep_at, now + (op).lease)
            FROM (
                SELECT n, names[n] AS name, ops[renewing[n]] AS op, {schema}.micros() AS now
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
            result := result || {schema}.apply_key(sender, names[n], ops[coalesce(ends[n - 1], 0) + 1 : ends[n]], labels);
            CONTINUE;
        END IF;
        IF leaving[n] > 0 THEN
            result := result || CASE WHEN gone[n] THEN {GONE} ELSE {DONE} END::bigint;
        END IF;
        IF joining[n] > 0 OR renewing[n] > 0 THEN
            result := result || {GRANTED}::bigint;
            result := result || done[n];
        END IF;
    END LOOP;
    RETURN result;
END $$;
