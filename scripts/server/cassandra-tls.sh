# The `cassandra` server, reached by TLS. It has no process of its own.

start_server() {
    eval "$("$scripts/servers" start cassandra)"
    local certificate=$FAIRLOCK_SERVERS/cassandra/certificate.pem
    # A server that someone else runs has no certificate here, and the TLS cases are then ignored.
    if [[ -f $certificate ]]; then echo "$FAIRLOCK_CASSANDRA_URL&tls_ca=$certificate"; fi >"$dir/url"
}

server_url() {
    cat "$dir/url"
}
