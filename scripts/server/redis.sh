# Standalone Redis without persistence. It also has a TLS port, which CONFIG GET shows.

# shellcheck source=scripts/redis.sh
source "$scripts/redis.sh"
faults=(restart_empty restart_from_snapshot pause)

start_server() {
    find_server
    make_certificate
    configure_node server "tls-port $(port tls)" "tls-cert-file \"$dir/tls.crt\"" \
        "tls-key-file \"$dir/tls.key\"" "tls-ca-cert-file \"$dir/tls.crt\""
    run_node server
}

server_url() {
    echo "$flavour://:fairlock@127.0.0.1:$(port server)"
}

# With whichever snapshot was saved last.
fault_restart() {
    find_server
    kill_process server
    run_node server
}

fault_restart_empty() {
    rm -f "$dir/server.rdb"
    fault_restart
}

fault_restart_from_snapshot() {
    find_server
    cli server save >/dev/null
    sleep 0.3
    fault_restart
}

fault_pause() {
    signal_process server STOP
    sleep 1.5
    signal_process server CONT
}
