-- Leases due timers, oldest first, as `transition::claim_record` defines it.
-- ARGV: the limit, the lease, the token, and the maximum response size in bytes, which only a single timer may exceed.
local limit, lease_end, token = tonumber(ARGV[1]), math.min(now + ARGV[2], MAX_TIME), ARGV[3]
local max_bytes = tonumber(ARGV[4])
-- Payloads are read in chunks, which stay small until the payloads are known to be small.
local LARGE_CHUNK_SIZE, SMALL_CHUNK_SIZE = 32, 4
-- The bytes that a timer adds to the response in addition to its key and payload.
local TIMER_OVERHEAD_BYTES = 48

-- The keys and scores of the oldest due records. Merges the sorted bands, reading `page_size` entries at a time.
local function find_oldest_due(bands)
  local cursors = {}
  for _, band in ipairs(bands) do
    if band.time <= now then cursors[#cursors + 1] = band end
  end
  if #cursors == 0 then return {} end
  if #cursors == 1 then return read_band(cursors[1].number, now, 0, limit) end

  local page_size = math.ceil(limit / #cursors)
  local function advance_cursor(cursor)
    cursor.index = cursor.index + 2
    if cursor.index > #cursor.page then
      cursor.page = read_band(cursor.number, now, cursor.offset, page_size)
      cursor.index, cursor.offset = 1, cursor.offset + page_size
    end
    local score = cursor.page[cursor.index + 1]
    if score ~= cursor.score then cursor.score, cursor.time = score, score and decode_score_time(score) or math.huge end
  end
  for _, cursor in ipairs(cursors) do
    cursor.page, cursor.index, cursor.offset, cursor.score = {}, 1, 0, ''
    advance_cursor(cursor)
  end

  local due = {}
  for count = 1, limit do
    local earliest = cursors[1]
    for i = 2, #cursors do
      if cursors[i].time < earliest.time then earliest = cursors[i] end
    end
    if not earliest.score then break end
    due[2 * count - 1], due[2 * count] = earliest.page[earliest.index], earliest.score
    advance_cursor(earliest)
  end
  return due
end

-- Returns the leased state of the record, or nil if it was quarantined, deleted or made pending instead.
local function lease_record(key, score, state)
  local record = decode_record(score, state)
  if not record then return quarantine_record(key) end
  if record.phase == RUNNING then
    record.lapses = math.min(record.lapses + 1, 255)
  elseif record.phase == CANCELLED or record.phase == REPLACED and record.deadline > now then
    return save_record(key, end_superseded_run(record))
  end
  record.phase, record.token, record.claimed = RUNNING, token, 1
  record.attempts = math.min(record.attempts + 1, 4294967295)
  return encode_state(record)
end

local bands = list_active_bands()
local due = find_oldest_due(bands)
local keys, payloads, headers = {}, {}, {}
if #due > 0 then
  allow_writes_at_maxmemory()
  local candidates = {}
  for i = 1, #due / 2 do candidates[i] = due[2 * i - 1] end
  local states = call('HMGET', STATES, unpack(candidates))
  local lease_score = string.format('%.0f', RUNNING * BAND_WIDTH + lease_end)
  local scores, leased, count, bytes = {}, {}, 0, 0
  local last_score, initial_state
  local from, chunk_size, is_full = 1, SMALL_CHUNK_SIZE, false
  while from <= #candidates and not is_full do
    local to = math.min(from + chunk_size - 1, #candidates)
    local chunk = call('HMGET', PAYLOADS, unpack(candidates, from, to))
    for i = from, to do
      local key, score, state, header = candidates[i], due[2 * i], states[i], nil
      local payload = chunk[i - from + 1] or ''
      bytes = bytes + #key + #payload + TIMER_OVERHEAD_BYTES
      if bytes > max_bytes and count > 0 then
        is_full = true
        break
      end
      if state then
        state = lease_record(key, score, state)
        header = state and string.sub(state, 1, STATE_BYTES)
      else
        if score ~= last_score then
          last_score = score
          initial_state = struct.pack(STATE_LAYOUT, FORMAT, RUNNING, token, decode_score_time(score), 1, 0, 1)
        end
        state, header = initial_state, initial_state
      end
      if state then
        count = count + 1
        keys[count], payloads[count], headers[count] = key, payload, header
        scores[2 * count - 1], scores[2 * count] = lease_score, key
        leased[2 * count - 1], leased[2 * count] = key, state
      end
    end
    from, chunk_size = to + 1, bytes / to * LARGE_CHUNK_SIZE <= max_bytes and LARGE_CHUNK_SIZE or SMALL_CHUNK_SIZE
  end

  if count > 0 then
    call('ZADD', INDEX, unpack(scores))
    -- Redis scans a small hash linearly for each field. One value over 64 bytes converts it to a hash table.
    if count > LARGE_CHUNK_SIZE then
      call('HSET', STATES, '', string.rep(' ', 65), unpack(leased))
      call('HDEL', STATES, '')
    else
      call('HSET', STATES, unpack(leased))
    end
  end
  bands = list_active_bands()
end

local next_due = false
for _, band in ipairs(bands) do next_due = math.min(next_due or MAX_TIME, band.time) end
return { clock, next_due, quarantined_count, keys, payloads, table.concat(headers) }
