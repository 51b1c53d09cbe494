# PgBouncer in transaction mode, before $FAIRLOCK_POSTGRES_URL or else the `postgres` server.

read_upstream() {
    eval "$("$scripts/servers" start postgres)"
    local pattern='^[a-z]+://([^:@/]+)(:([^@]*))?@([^:/]+)(:([0-9]+))?/([^?]+)'
    [[ $FAIRLOCK_POSTGRES_URL =~ $pattern ]] ||
        fail "set FAIRLOCK_PGBOUNCER_URL, or write FAIRLOCK_POSTGRES_URL as postgres://USER:PASSWORD@HOST:PORT/DATABASE"
    user=${BASH_REMATCH[1]} host=${BASH_REMATCH[4]} upstream_port=${BASH_REMATCH[6]:-5432} database=${BASH_REMATCH[7]}
    password=$(printf %b "${BASH_REMATCH[3]//%/\\x}")
}

start_server() {
    command -v pgbouncer >/dev/null || install_debian pgbouncer
    read_upstream
    (
        umask 077
        printf '"%s" "%s"\n' "$user" "${password//\"/\"\"}" >"$dir/users"
        echo "postgres://$user:${BASH_REMATCH[3]}@127.0.0.1:$(port pgbouncer)/$database" >"$dir/url"
    )
    cat >"$dir/pgbouncer.ini" <<INI
[databases]
* = host=$host port=$upstream_port

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $(port pgbouncer)
unix_socket_dir =
auth_type = md5
auth_file = $dir/users
pool_mode = transaction
max_client_conn = 900
log_connections = 0
log_disconnections = 0
INI
    give_away "$dir"
    spawn pgbouncer "${unprivileged[@]}" pgbouncer pgbouncer.ini
    wait_for 30 PgBouncer grep "process up" "$dir/pgbouncer.log"
}

server_url() {
    cat "$dir/url"
}
