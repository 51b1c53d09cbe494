INSERT INTO {table} (id, expiry_ms, timestamp, metadata)
VALUES (?, ?, toTimestamp(now()), ?) IF NOT EXISTS USING TTL ?
