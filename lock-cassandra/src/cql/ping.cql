SELECT key FROM system.local WHERE key = 'local'
