-- Each cell has a TTL of its own, so all are written again.
UPDATE {table} USING TTL ? SET expiry_ms = ?, timestamp = toTimestamp(now()), metadata = ?
WHERE id = ? IF metadata = ?
