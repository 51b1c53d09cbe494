-- The common case takes no command of its own: a line, whose first ticket holds the key.
local LINE_TICKETS, LINE_BYTES = 128, 16384
local NEW_ENTRY, LEFT = ENTRY .. 'c0', encode('>d', DONE)

-- Walks a line. Gives its number of tickets, the earliest deadline and the last token, and for each
-- id where its entry starts and how many come before it.
local function survey(line)
  local at, size, earliest, last, starts, places = 1, 0, math.huge, 0, {}, {}
  while at < #line do
    local _, deadline, token, _, id, length, body_at = decode(ENTRY, line, at)
    starts[id], places[id] = at, size
    if deadline < earliest then
      earliest = deadline
    end
    at, size, last = body_at + length, size + 1, token
  end
  return size, earliest, last, starts, places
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
  -- A run of leaves only moves `head`, and one of joins fills `added`, so neither copies the line.
  local head, added, bytes, holder_left, any_waits = 1, nil, 0, false, false
  -- The line is surveyed when an operation first needs more than its head.
  local size, earliest, last, starts, places
  for n = replied + 1, replied + count do
    local kind, id, named, lease, extra
    kind, id, named, lease, extra, at = decode(OP, input, at)
    local _, deadline, token, joined, first, length, body_at
    if head < #line and not size then
      _, deadline, token, joined, first, length, body_at = decode(ENTRY, line, head)
    end
    if head > #line and kind <= TRY then
      token, head, size, holder_left = next_token(), 1, nil, false
      line = encode(NEW_ENTRY, IS_LINE, now + lease, token, now, id, #extra, extra)
      reply[n] = encode('>dd', GRANTED, token)
    elseif kind == LEAVE and id == first and named == 0 and deadline > now then
      head, reply[n], holder_left = body_at + length, LEFT, true
    else
      if not size then
        line, head = line:sub(head), 1
        bytes, size, earliest, last, starts, places = #line, survey(line)
      end
      local found, ahead = starts[id], places[id]
      if earliest <= now or ahead and not found then
        return
      elseif found then
        _, deadline, token, joined, _, length, body_at = decode(ENTRY, line, found)
        if named ~= 0 and named ~= token then
          return
        elseif kind == LEAVE and not any_waits then
          line, reply[n] = line:sub(1, found - 1) .. line:sub(body_at + length), LEFT
          size, holder_left = nil, holder_left or ahead == 0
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
      elseif kind > TRY or not both_exclusive(line, extra) then
        return
      elseif kind == TRY then
        reply[n] = encode('>d', BUSY)
      elseif size == LINE_TICKETS or bytes + #extra > LINE_BYTES then
        return
      else
        token, any_waits, added = next_token(), true, added or {}
        added[#added + 1] = encode(NEW_ENTRY, IS_LINE, now + lease, token, now, id, #extra, extra)
        reply[n] = encode('>ddddd', WAITING, token, last, size - 1, earliest - now)
        places[id], size, last, bytes = size, size + 1, token, bytes + #added[#added]
        if now + lease < earliest then
          earliest = now + lease
        end
      end
    end
  end
  if head > 1 then
    line = line:sub(head)
  end
  if holder_left and line ~= '' then
    local _, deadline, token, _, id = decode(ENTRY, line)
    if deadline <= now then
      return
    elseif token <= known_to then
      wakeups[#wakeups + 1] = { 'granted', line:sub(FIRST_BODY, FIRST_BODY + 7), id, token }
    end
  end
  return at, line ~= '' and (added and line .. table.concat(added) or line)
end
