-- Cancels the timers in ARGV that have no state. Returns '?' for the others, which `change.lua` handles.
local states = call('HMGET', STATES, unpack(ARGV))
local stateless_keys, count = {}, 0
for i = 1, #ARGV do
  if not states[i] then
    count = count + 1
    stateless_keys[count] = ARGV[i]
  end
end

local removed_count = count > 0 and call('ZREM', INDEX, unpack(stateless_keys)) or 0
if removed_count == #ARGV then
  call('HDEL', PAYLOADS, unpack(ARGV))
  return { string.rep('P', removed_count), false, 0 }
end

local result_codes = {}
for i, key in ipairs(ARGV) do
  result_codes[i] = states[i] and '?' or removed_count > 0 and call('HDEL', PAYLOADS, key) == 1 and 'P' or 'N'
end
return { table.concat(result_codes), false, 0 }
