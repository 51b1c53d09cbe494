CREATE TABLE IF NOT EXISTS {table} (key text PRIMARY KEY, version bigint, state blob);
