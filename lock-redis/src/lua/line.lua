-- The common case takes no command of its own: a line, whose first ticket holds the key.
local LONGEST_LINE = 16
local NEW_ENTRY, LEFT = ENTRY .. 'c0', encode('>d', DONE)

-- Walks a line. Gives where the entry with this id starts, if there is one, and how many come before
-- it or the end, the earliest deadline and the last token.
local function survey(line, wanted)
  local at, found, ahead, earliest, last = 1, nil, 0, math.huge, 0
  while at < #line do
    local _, deadline, token, _, id, length, body_at = decode(ENTRY, line, at)
    if id == wanted then
      found = at
    elseif not found then
      ahead = ahead + 1
    end
    if deadline < earliest then
      earliest = deadline
    end
    at, last = body_at + length, token
  end
  return found, ahead, earliest, last
end

-- Whether the line's holder and a join's body each take the whole of the same capacity.
local function both_exclusive(line, body)
  local _, held, capacity = decode(BODY, line, FIRST_BODY)
  local _, weight, asked = decode(BODY, body)
  return held == capacity and weight == capacity and asked == capacity
end

-- Applies a key's operations. Gives the position after them and the key's new value, or nothing if
-- they need a queue, as does a leave after a reply of "waiting", which it could make untrue.
local function apply_to_line(line, at, count)
  local holder_left, any_waits = false, false
  for n = replied + 1, replied + count do
    local kind, id, named, lease, extra
    kind, id, named, lease, extra, at = decode(OP, input, at)
    local _, deadline, token, joined, first, length, body_at
    if line ~= '' then
      _, deadline, token, joined, first, length, body_at = decode(ENTRY, line)
    end
    if not first and kind <= TRY then
      token = next_token()
      line = encode(NEW_ENTRY, IS_LINE, now + lease, token, now, id, #extra, extra)
      reply[n] = encode('>dd', GRANTED, token)
    elseif kind == LEAVE and id == first and named == 0 and deadline > now and not any_waits then
      line, reply[n], holder_left = line:sub(body_at + length), LEFT, true
    else
      local found, ahead, earliest, last = survey(line, id)
      if earliest <= now then
        return
      elseif found then
        _, deadline, token, joined, _, length, body_at = decode(ENTRY, line, found)
        if named ~= 0 and named ~= token then
          return
        elseif kind == LEAVE and ahead > 0 and not any_waits then
          line, reply[n] = line:sub(1, found - 1) .. line:sub(body_at + length), LEFT
        elseif kind == CHECK or kind == RENEW and extra == '' then
          if kind == RENEW and now + lease > deadline then
            local entry = encode(ENTRY, IS_LINE, now + lease, token, joined, id, length)
            line = line:sub(1, found - 1) .. entry .. line:sub(body_at)
          end
          any_waits = any_waits or ahead > 0
          reply[n] = ahead == 0 and encode('>dd', GRANTED, token)
            or encode('>ddddd', WAITING, token, 0, ahead - 1, earliest - now)
        else
          return
        end
      elseif kind == RENEW or kind == CHECK or kind == LEAVE then
        reply[n] = encode('>d', GONE)
      elseif kind > TRY or ahead == LONGEST_LINE or not both_exclusive(line, extra) then
        return
      elseif kind == TRY then
        reply[n] = encode('>d', BUSY)
      else
        token, any_waits = next_token(), true
        line = line .. encode(NEW_ENTRY, IS_LINE, now + lease, token, now, id, #extra, extra)
        reply[n] = encode('>ddddd', WAITING, token, last, ahead - 1, earliest - now)
      end
    end
    -- A line that has been empty has only tickets of this call, which need no wake-up.
    holder_left = holder_left and line ~= ''
  end
  if holder_left then
    local _, deadline, token, _, id = decode(ENTRY, line)
    if deadline <= now then
      return
    elseif token <= known_to then
      wakeups[#wakeups + 1] = { 'granted', line:sub(FIRST_BODY, FIRST_BODY + 7), id, token }
    end
  end
  return at, line ~= '' and line
end
