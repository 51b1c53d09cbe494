# Standalone Valkey, set up and broken in the same ways as Redis.

flavour=valkey
# shellcheck source=scripts/server/redis.sh
source "$scripts/server/redis.sh"
