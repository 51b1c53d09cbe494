SELECT metadata FROM {table} WHERE id = ?
