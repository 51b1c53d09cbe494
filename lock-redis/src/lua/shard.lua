-- Opens the shard: reads the time and the keys' values, and notices if tickets may have been lost.
--
-- ARGV[1] is what the client knows, ARGV[2] is the script's own input, ARGV[3] is the record's
-- field, and the keys follow.
local max_lease, waits, replicas, known_id, known_since, known_replicas, last_seen, by_sentinel =
  decode('>dddddddd', ARGV[1])
local input = ARGV[2]
local time = call('TIME')
local now = time[1] * 1e6 + time[2]
local values = call('HMGET', locks, unpack(ARGV, 3))

-- The index keeps an empty member, because while a slot migrates, Cluster refuses a call for which
-- only one of the two exists.
local function clear()
  call('UNLINK', locks, index)
  call('ZADD', index, '0', '')
end

local last_token, wait_ends, checked, replication_id, run_id, former_replicas = 0, 0, 0, 0, 0, 0
if values[1] then
  local version, stored_lease = values[1]:byte()
  if version ~= VERSION then
    return redis.error_reply('FAIRLOCKFORMAT ' .. tostring(version))
  end
  version, stored_lease, last_token, wait_ends, checked, replication_id, run_id, former_replicas =
    decode(RECORD, values[1])
  if stored_lease ~= max_lease then
    return redis.error_reply(string.format('FAIRLOCKLEASE %.0f', stored_lease))
  end
else
  -- The shard is new, or someone has deleted the hash alone.
  clear()
end

-- A Sentinel that is cut off with the primary may have forgotten the replicas. Its count is lowered
-- only by one, which keeps the old and the new majority overlapping, only while the former majority
-- is here, and to no fewer than are here.
if by_sentinel == 1 and replicas < former_replicas then
  local online = select(2, call('INFO', 'replication'):gsub('state=online', ''))
  if replicas < former_replicas - 1 or online < former_replicas / 2 or replicas < online then
    return redis.error_reply(string.format(
      'TRYAGAIN a Sentinel lists %d replicas where there were %d; if that is right, connect once with replicas=%d',
      replicas, former_replicas, replicas))
  end
end

local function record()
  return encode(
    RECORD, VERSION, max_lease, last_token, wait_ends, checked, replication_id, run_id, replicas)
end

-- A restart and a promotion both change the replication id. A new connection brings the new id, and
-- neither fits in 5 ms behind a connection that lives on, so a busy shard seldom pays for INFO.
if waits == 0 then
  checked = now
elseif known_id ~= replication_id or now < checked or now > checked + 5000 then
  local function id_in(info, name)
    local _, last = info:find(name, 1, true)
    return tonumber(info:sub(last + 1, last + 6), 16) * 2 ^ 24 + tonumber(info:sub(last + 7, last + 12), 16)
  end
  local replication = call('INFO', 'replication')
  if not replication:find('role:master', 1, true) then
    return redis.error_reply('READONLY the server is a replica')
  end
  local id = id_in(replication, 'master_replid:')
  if id ~= replication_id then
    local server = call('INFO', 'server')
    local run, former_id = id_in(server, 'run_id:'), id_in(replication, 'master_replid2:')

    -- From `since` on, no other server has confirmed a lease.
    local since = now
    local most_replicas = math.max(replicas, former_replicas)
    if former_id == 0 and most_replicas < 2 then
      -- A server can forget that it was promoted, but with so few replicas a former primary cannot
      -- have gone on without it. Its uptime may be overstated by a second.
      since = math.min(now, now - (server:match('uptime_in_seconds:(%d+)') - 1) * 1e6)
    else
      -- The former primary goes on confirming until this many replicas have left it for this one,
      -- even if it has since lowered its count by one.
      local needed = most_replicas > 1 and math.ceil(most_replicas / 2) or 0
      if id == known_id and known_replicas >= needed then
        since = math.min(now, known_since)
      elseif select(2, replication:gsub('state=online', '')) < needed then
        return redis.error_reply('TRYAGAIN too few replicas follow the new primary so far')
      end
    end

    -- A record written since then is complete: its slot has migrated here, or the id has changed
    -- only because a first replica came or the last one went.
    local same_data = run == run_id or run_id == 0 or server:find('_mode:cluster', 1, true)
    local promoted = former_id ~= 0 and former_id == replication_id
    if not (values[1] and since <= checked and same_data and not promoted) then
      if not values[1] and last_seen > since then
        -- This client has seen a record since then, so it was flushed or the server was swapped.
        since = now
      end
      wait_ends = math.max(wait_ends, since + max_lease)
      -- No earlier token is above this, even if the clock is behind the former server's.
      last_token = math.max(last_token, wait_ends)
      if wait_ends > now then
        -- What survived may have been released or resumed since, and must not come back to life.
        clear()
        values = {}
      end
    end
    replication_id, run_id, checked = id, run, now
    -- The removal lets the write through on a server at its memory limit.
    call('HDEL', locks, '')
    call('HSET', locks, '\0', record())
  end
  checked = now
end

local withheld = waits == 1 and wait_ends > now
-- Every reply starts with the time, and how much of the wait is left.
local reply, replied = { encode('>dd', now, withheld and wait_ends - now or 0) }, 1
