-- Both cells are written each time, so they expire together. No state is ever empty: naming it in
-- the condition only brings it back with a refusal. A null version stands for no record.
UPDATE {table} USING TTL ? SET version = ?, state = ? WHERE key = ? IF version = ? AND state != 0x
