-- Applies a key's operations if it never has more than a lone ticket, which takes no command.
-- Gives the position after them and the key's new value, or nothing if they need a queue.
local function apply_to_lone(value, at, count)
  local holder, deadline, token, joined, body_at
  if value then
    local kind
    kind, deadline, token, joined, holder, body_at = decode(LONE, value)
    if kind ~= IS_LONE then
      return
    elseif deadline <= now then
      holder, value = nil, false
    end
  end
  for n = replied + 1, replied + count do
    local kind, id, named, lease, extra
    kind, id, named, lease, extra, at = decode(OP, input, at)
    local found = id == holder and (named == 0 or named == token)
    if kind == LEAVE then
      reply[n] = encode('>d', found and DONE or GONE)
      if found then
        holder, value = nil, false
      end
    elseif kind <= TRY and not holder then
      holder, deadline, token, joined = id, now + lease, next_token(), now
      value, body_at = encode(LONE, IS_LONE, deadline, token, now, id) .. extra, nil
      reply[n] = encode('>dd', GRANTED, token)
    elseif not body_at then
      return
    elseif kind == RENEW and found and extra == '' then
      deadline = math.max(deadline, now + lease)
      value = encode(LONE, IS_LONE, deadline, token, joined, id) .. value:sub(body_at)
      reply[n] = encode('>dd', GRANTED, token)
    elseif kind == TRY and id ~= holder then
      local _, held, capacity = decode(BODY, value, body_at)
      local _, weight, asked = decode(BODY, extra)
      if asked ~= capacity or held + weight <= capacity then
        return
      end
      reply[n] = encode('>d', BUSY)
    else
      return
    end
  end
  return at, value
end
