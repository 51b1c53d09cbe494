# PostgreSQL with its default durability. The superuser is `fairlock`, and so is its password.

faults=(crash pause)
# An immediate shutdown: no checkpoint and no flush, but it takes its children along.
kill_signal=QUIT
settings=() url_options=

prepare_files() {
    :
}

find_postgres() {
    local initdb
    initdb=$(ls "$unpacked"/usr/lib/postgresql/*/bin/initdb /usr/lib/postgresql/*/bin/initdb 2>/dev/null | sort -V | tail -n 1) || true
    PATH=${initdb:+$(dirname "$initdb"):}$PATH
    command -v initdb >/dev/null
}

start_server() {
    find_postgres || { install_debian postgresql && find_postgres; } || fail "cannot find PostgreSQL's initdb"
    echo fairlock >"$dir/password"
    prepare_files
    give_away "$dir"
    (cd "$dir" && "${unprivileged[@]}" initdb --pgdata=data --username=fairlock --pwfile=password \
        --auth=md5 --encoding=UTF8 --locale=C --no-sync >/dev/null)
    run_postgres
}

run_postgres() {
    find_postgres
    spawn postgres "${unprivileged[@]}" postgres -D "$dir/data" -p "$(port postgres)" \
        -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c max_connections=400 "${settings[@]}"
    wait_for 60 PostgreSQL "$(dirname "$(command -v initdb)")/pg_isready" --host=127.0.0.1 --port="$(port postgres)"
}

server_url() {
    echo "postgres://fairlock:fairlock@127.0.0.1:$(port postgres)/postgres$url_options"
}

fault_crash() {
    kill_process postgres
    run_postgres
}

fault_pause() {
    local processes
    processes="$(<"$dir/postgres.pid") $(pgrep -P "$(<"$dir/postgres.pid")")"
    kill -STOP $processes 2>/dev/null || true
    sleep 1.5
    kill -CONT $processes 2>/dev/null || true
}
