-- Schedules timers whose keys are unused or hold a timer that has no state. Returns '?' for the others, which
-- `change.lua` handles.
-- ARGV[3]: '1' to keep existing timers. ARGV[4]: the deadlines, as doubles. Then a key and a payload for each timer.
local count = (#ARGV - 4) / 2
local entries = { struct.unpack('>' .. string.rep('d', count), ARGV[4]) }

-- Random inserts into millions of entries miss the CPU cache at every step. So on a large queue, batches write to one
-- stripe of the index for 256 ms at a time, and that stripe stays in the cache.
local base_score = 0
if count >= 8 and call('ZCARD', INDEX) > 131072 then
  base_score = (FIRST_STRIPE + math.floor(now / 256) % (BAND_COUNT - FIRST_STRIPE)) * BAND_WIDTH
end

local earliest_due = MAX_TIME
for i = count, 1, -1 do
  local due = resolve_deadline(entries[i])
  entries[2 * i - 1], entries[2 * i] = base_score + due, ARGV[2 * i + 3]
  if due < earliest_due then earliest_due = due end
end

-- Every record is in the index, so if `ZADD NX` adds `count` entries, all timers are new and nothing needs to be read.
if call('ZADD', INDEX, 'NX', unpack(entries, 1, 2 * count)) == count then
  call('HSET', PAYLOADS, unpack(ARGV, 5))
  return { string.rep('C', count), send_signal(earliest_due), 0 }
end

local keys, result_codes, index_entries, payloads = {}, {}, {}, {}
for i = 1, count do keys[i] = entries[2 * i] end
local states = call('HMGET', STATES, unpack(keys))
for i, key in ipairs(keys) do
  if states[i] then
    result_codes[i] = '?'
  elseif call('HEXISTS', PAYLOADS, key) == 0 then
    result_codes[i] = 'C'
  else
    result_codes[i] = ARGV[3] == '1' and 'K' or 'R'
  end
  if result_codes[i] == 'C' or result_codes[i] == 'R' then
    local offset = #index_entries
    index_entries[offset + 1], index_entries[offset + 2] = entries[2 * i - 1], key
    payloads[offset + 1], payloads[offset + 2] = key, ARGV[2 * i + 4]
  end
end
if #index_entries == 0 then return { table.concat(result_codes), false, 0 } end
call('ZADD', INDEX, unpack(index_entries))
call('HSET', PAYLOADS, unpack(payloads))
return { table.concat(result_codes), send_signal(earliest_due), 0 }
