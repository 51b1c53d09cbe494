# Temporal's development server, for examples/temporal. Its URL is a host and port.

use_temporal() {
    use_conda temporal 'temporalio-cli>=1.7'
}

start_server() {
    use_temporal
    spawn temporal temporal server start-dev --ip 127.0.0.1 --port "$(port temporal)" --headless
    wait_for 120 Temporal temporal workflow list --address "$(server_url)"
}

server_url() {
    echo "127.0.0.1:$(port temporal)"
}
