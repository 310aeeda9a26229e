-- The server's clock in milliseconds. `now` is rounded down, to compare with deadlines. `now_rounded_up` is the start
-- of a delay, so that no timer fires early.
local MAX_TIME = 253402300799999
local clock = call('TIME')
local micros = clock[1] * 1e6 + clock[2]
local submillisecond_micros = micros % 1000
local now = (micros - submillisecond_micros) / 1000
local now_rounded_up = submillisecond_micros > 0 and now + 1 or now

-- Converts an encoded deadline to a time. A value of 0 or more is a time; a negative value is `-1 - delay`.
local function resolve_deadline(deadline)
  if deadline >= 0 then return deadline end
  deadline = now_rounded_up - 1 - deadline
  return deadline < MAX_TIME and deadline or MAX_TIME
end

