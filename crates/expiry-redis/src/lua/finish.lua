-- Deletes running timers whose handlers succeeded. Returns '?' for the others, which `change.lua` handles.
-- ARGV[1]: the tokens, 8 bytes each. Then the keys.
local sub, tokens = string.sub, ARGV[1]
local states = call('HMGET', STATES, unpack(ARGV, 2))
local done_keys, count, result_codes = {}, 0, {}
local last_state, lease_token
for i = 1, #states do
  local state = states[i]
  if state ~= last_state then
    -- Format 1, running.
    last_state, lease_token = state, state and sub(state, 1, 2) == '\1\1' and sub(state, 3, 10)
  end
  if lease_token == sub(tokens, 8 * i - 7, 8 * i) then
    count = count + 1
    done_keys[count], result_codes[i] = ARGV[i + 1], 'D'
  else
    result_codes[i] = '?'
  end
end

if count > 0 then
  call('ZREM', INDEX, unpack(done_keys))
  call('HDEL', PAYLOADS, unpack(done_keys))
  call('HDEL', STATES, unpack(done_keys))
end
return { count == #states and string.rep('D', count) or table.concat(result_codes), false, 0 }
