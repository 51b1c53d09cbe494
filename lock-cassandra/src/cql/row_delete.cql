DELETE FROM {table} WHERE id = ? IF metadata = ?
