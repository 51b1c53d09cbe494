# What the Redis and Valkey servers share. A node is named by its process, and has its files in $dir.
#
# The default user's password is `fairlock`. Replicas and Sentinels log in as `peer`, so that
# switching that user off cuts a node off from them and not from its clients.

flavour=${flavour:-redis}

find_server() {
    if [[ $flavour == valkey ]]; then
        use_conda valkey valkey-server
    elif ! command -v redis-server >/dev/null; then
        install_debian redis-server redis-tools
    fi
}

# cli NODE COMMAND...
cli() {
    local node=$1
    shift
    REDISCLI_AUTH=fairlock timeout 10 "$flavour-cli" -h 127.0.0.1 -p "$(port "$node")" "$@" | tr -d '\r'
}

# info NODE FIELD
info() {
    cli "$1" info | sed -n "s/^$2://p"
}

# info_is NODE FIELD VALUE
info_is() {
    [[ $(info "$1" "$2") == "$3" ]]
}

# configure_node NODE LINE...
configure_node() {
    local node=$1
    shift
    printf '%s\n' "bind 127.0.0.1" "port $(port "$node")" "dbfilename $node.rdb" 'save ""' \
        "requirepass fairlock" "user peer on >peer ~* &* +@all" "masteruser peer" "masterauth peer" \
        "repl-diskless-sync-delay 0" "$@" >"$dir/$node.conf"
}

# run_node NODE ARGUMENT...
run_node() {
    local node=$1
    shift
    spawn "$node" "$flavour-server" "$dir/$node.conf" "$@"
    wait_for 30 "$node" answers "$node"
}

answers() {
    [[ $(cli "$1" ping) == PONG ]]
}

is_primary() {
    info_is "$1" role master
}

# Whether a node is a replica that is in step with its primary.
follows() {
    info_is "$1" master_link_status up
}

shut_out_peers() {
    cli "$1" acl setuser peer off >/dev/null
    cli "$1" client kill user peer >/dev/null
}

admit_peers() {
    cli "$1" acl setuser peer on >/dev/null
}

# How long a replaced primary stays within its clients' reach. It outlasts the tests' `max_lease`
# in their failover runs, so that a primary that went on confirming would make a second holder.
split_seconds=4
