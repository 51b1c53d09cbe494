-- What line.lua and queue.lua share. The input is a byte that says whether a full server may refuse
-- the batch, the client, the most tickets in a queue, and for each key a count and its operations.

-- kind, id, token or 0, lease, and a join's body, a renewal's minimum hold or a transfer's new id
local OP = '>Bc16ddI2c0'
local JOIN, TRY, RENEW, CHECK, LEAVE, REVOKE, TRANSFER = 1, 2, 3, 4, 5, 6, 7
local GRANTED, WAITING, DONE, GONE, REVOKED, BUSY, OTHER_CAPACITY, FULL = 1, 2, 3, 4, 5, 6, 7, 8

local refusable, client, queue_limit, first_key = decode('>Bc8d', input)
-- Tickets above this join in this call, and hear of their grant in the reply.
local known_to = last_token
local wakeups = {}

local function next_token()
  last_token = last_token < now and now or last_token + 1
  return last_token
end
