-- Replies with each key's number of tickets and then, for each in order, its id, a TICKET, the
-- length of its body and the body.
local function add(id, fixed, body)
  reply[#reply + 1] = id .. fixed .. encode('>d', #body) .. body
end

for n = 4, #ARGV do
  local key, value = ARGV[n], values[n - 2]
  if not value then
    reply[#reply + 1] = encode('>d', 0)
  elseif value:byte() == IS_PACKED then
    local packed = tickets_in(value)
    reply[#reply + 1] = encode('>d', #packed)
    for _, t in ipairs(packed) do
      add(t.id, encode(TICKET, t.token, t.deadline, t.joined, t.kept, t.revoked), t.body)
    end
  else
    local members = call('ZRANGEBYLEX', index, '[' .. key .. '\0o', '(' .. key .. '\0p')
    local fixed = struct.size(TICKET)
    reply[#reply + 1] = encode('>d', #members)
    for _, member in ipairs(members) do
      local id = member:sub(-16)
      local stored = call('HGET', locks, key .. '\0' .. id)
      add(id, stored:sub(1, fixed), stored:sub(fixed + 1))
    end
  end
end
return table.concat(reply)
