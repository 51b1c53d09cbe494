SELECT encode(key, 'hex') FROM {schema}.keys WHERE key = ANY ({names})
EXCEPT
SELECT encode(key, 'hex') FROM (SELECT key FROM {schema}.keys WHERE key = ANY ({names}) FOR UPDATE SKIP LOCKED) free
