# A PostgreSQL that offers TLS. It is a server of its own, because the relays read the other's traffic.

# shellcheck source=scripts/server/postgres.sh
source "$scripts/server/postgres.sh"
faults=()
settings=(-c ssl=on -c "ssl_cert_file=$dir/tls.crt" -c "ssl_key_file=$dir/tls.key")
url_options="?sslmode=verify-full&sslrootcert=$dir/tls.crt"

prepare_files() {
    make_certificate
}
