-- Reads and writes whole records, as tables with the fields of `transition::Record`. Payloads are stored separately.
local PENDING, RUNNING, REPLACED, CANCELLED, DEAD = 0, 1, 2, 3, 4
local FORMAT, STATE_LAYOUT, STATE_BYTES = 1, '>BBc8I8I4BB', 24
local NO_TOKEN = '\0\0\0\0\0\0\0\0'
local quarantined_count = 0

-- A server at `maxmemory` rejects a script only if its first write could add data, so scripts that drain a queue begin
-- with this deletion.
local function allow_writes_at_maxmemory()
  call('HDEL', STATES, '')
end

local function create_record(deadline)
  return {
    phase = PENDING, token = NO_TOKEN, deadline = deadline, next_claim = deadline,
    attempts = 0, lapses = 0, claimed = 0, error = '',
  }
end

local function is_leased(record)
  return record.phase ~= PENDING and record.phase ~= DEAD
end

local function decode_score_time(score)
  score = tonumber(score)
  return score > 0 and math.ceil(score % BAND_WIDTH) or 0
end

-- The keys and scores in `band` up to `max_time`: at most `limit` entries, starting at `offset`.
local function read_band(band, max_time, offset, limit)
  local from = band == PENDING and '-inf' or band * BAND_WIDTH
  return call('ZRANGEBYSCORE', INDEX, from, band * BAND_WIDTH + max_time, 'WITHSCORES', 'LIMIT', offset, limit)
end

-- The number and earliest time of each non-empty band other than `DEAD`.
local function list_active_bands()
  local bands, from = {}, '-inf'
  while true do
    local score = call('ZRANGEBYSCORE', INDEX, from, BAND_COUNT * BAND_WIDTH - 1, 'WITHSCORES', 'LIMIT', 0, 1)[2]
    if not score then return bands end
    local number = math.max(math.floor(tonumber(score) / BAND_WIDTH), 0)
    if number ~= DEAD then bands[#bands + 1] = { number = number, time = decode_score_time(score) } end
    from = (number + 1) * BAND_WIDTH
  end
end

-- Returns nil if `state` is corrupt or in another format.
local function decode_record(score, state)
  local record = create_record(decode_score_time(score))
  if not state then return record end
  if #state < STATE_BYTES then return nil end
  local format
  format, record.phase, record.token, record.deadline, record.attempts, record.lapses, record.claimed =
    struct.unpack(STATE_LAYOUT, state)
  record.error = string.sub(state, STATE_BYTES + 1)
  local band = math.floor(tonumber(score) / BAND_WIDTH)
  local is_valid = format == FORMAT and record.phase == band and record.deadline <= MAX_TIME
  return is_valid and record or nil
end

local function encode_state(record)
  return struct.pack(
    STATE_LAYOUT, FORMAT, record.phase, record.token, record.deadline, record.attempts, record.lapses, record.claimed
  ) .. record.error
end

local function save_record(key, record)
  if not record then
    call('ZREM', INDEX, key)
    call('HDEL', PAYLOADS, key)
    call('HDEL', STATES, key)
    return
  end
  call('ZADD', INDEX, record.phase * BAND_WIDTH + record.next_claim, key)
  local state = encode_state(record)
  if state == encode_state(create_record(record.next_claim)) then
    call('HDEL', STATES, key)
  else
    call('HSET', STATES, key, state)
  end
end

local function quarantine_record(key)
  local fields = { call('ZSCORE', INDEX, key), call('HGET', STATES, key), call('HGET', PAYLOADS, key) }
  call('HSET', QUARANTINE, key, cmsgpack.pack(fields))
  save_record(key, nil)
  quarantined_count = quarantined_count + 1
end

-- Ends any lease. `next_claim` is never before the deadline, so a clock that is set back cannot make a retry early.
local function set_pending_until(record, time)
  record.phase, record.token, record.next_claim = PENDING, NO_TOKEN, math.max(time, record.deadline)
  return record
end

local function end_superseded_run(record)
  return record.phase == REPLACED and set_pending_until(record, 0) or nil
end

