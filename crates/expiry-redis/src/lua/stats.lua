-- Counts as `transition::Record::add_to_stats` does: pending, due, running, dead, and the age of the oldest due.
local function count_in_band(band, from, to)
  return call('ZCOUNT', INDEX, band * BAND_WIDTH + from, band * BAND_WIDTH + to)
end

local pending, due, oldest = count_in_band(RUNNING, 0, now) + count_in_band(REPLACED, 0, MAX_TIME), 0, MAX_TIME
for _, band in ipairs(list_active_bands()) do
  local is_pending = band.number == PENDING or band.number >= FIRST_STRIPE
  if is_pending then pending = pending + count_in_band(band.number, 0, MAX_TIME) end
  if is_pending or band.number == RUNNING then
    due, oldest = due + count_in_band(band.number, 0, now), math.min(oldest, band.time)
  end
end

-- A replacement is due only after its own deadline, which only its state holds. The next claim resolves these records,
-- so there are few; the limit keeps the script short if no worker is running.
local replaced = read_band(REPLACED, now, 0, 1000)
for index = 1, #replaced, 2 do
  local record = decode_record(replaced[index + 1], call('HGET', STATES, replaced[index]))
  if record and record.deadline <= now then
    due, oldest = due + 1, math.min(oldest, math.max(record.next_claim, record.deadline))
  end
end
local running, dead = count_in_band(RUNNING, now + 1, MAX_TIME), count_in_band(DEAD, 0, MAX_TIME)
return { pending, due, running, dead, due > 0 and now - oldest }
