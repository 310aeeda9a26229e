-- Notifies workers of a timer due at `due`, and returns `due`. Returns false instead if workers will poll before then,
-- or will wake for an earlier timer (only band 0 is checked), because each claim returns the next due time.
-- ARGV[1] is the wake mode. ARGV[2] is the signal horizon in milliseconds.
local function send_signal(due)
  if due > now + ARGV[2] or call('ZCOUNT', INDEX, '-inf', due - 1) > 0 then return false end
  -- A signal is only an optimization, so a rejected one must not fail the write.
  if ARGV[1] == 'sorted-set' then
    redis.pcall('PUBLISH', WAKE, due)
  elseif ARGV[1] == 'keyspace' then
    redis.pcall('SET', WAKE, '', 'PX', math.max(due - now, 1))
  end
  return due
end

