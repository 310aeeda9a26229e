-- Applies any write to any record, as `transition::apply_op` defines it.
-- ARGV[3]: '1' if the batch adds no timer. Then five arguments for each write: key, operation, time, data and detail.
-- An operation returns its result code, then true and the new record (nil to delete it) if it changed anything.
local operation_handlers, outcome_handlers = {}, {}

local function is_timer(record)
  return record and record.phase ~= CANCELLED
end

function operation_handlers.schedule(old_record, deadline, _, detail)
  local keep_existing, dead, claimed, attempts, error_offset = struct.unpack('>BBBI4', detail)
  if keep_existing == 1 and is_timer(old_record) then return 'K' end
  local new_record = create_record(resolve_deadline(deadline))
  new_record.attempts, new_record.error = attempts, string.sub(detail, error_offset)
  new_record.claimed = math.max(claimed, is_timer(old_record) and old_record.claimed or 0)
  if old_record and is_leased(old_record) then
    new_record.phase, new_record.token, new_record.next_claim = REPLACED, old_record.token, old_record.next_claim
  end
  if dead == 1 then new_record.phase, new_record.token = DEAD, NO_TOKEN end
  return is_timer(old_record) and 'R' or 'C', true, new_record
end

function operation_handlers.cancel(record)
  if not is_timer(record) then return 'N' end
  local result_code = record.claimed == 1 and 'L' or 'P'
  if not is_leased(record) then return result_code, true, nil end
  record.phase = CANCELLED
  return result_code, true, record
end

function operation_handlers.reschedule(record, deadline)
  if not is_timer(record) then return 'N' end
  if record.claimed == 1 then return 'L' end
  record.deadline = resolve_deadline(deadline)
  if record.phase == PENDING then record.next_claim = record.deadline end
  return 'M', true, record
end

function operation_handlers.revive(record)
  if not is_timer(record) then return 'N' end
  if record.phase ~= DEAD then return 'A' end
  record.attempts = 0
  return 'V', true, set_pending_until(record, now)
end

function outcome_handlers.done() end

function outcome_handlers.retry(record, time, cause)
  record.lapses, record.error = 0, cause
  return set_pending_until(record, resolve_deadline(time))
end

function outcome_handlers.snooze(record, deadline)
  record.deadline, record.lapses, record.attempts = resolve_deadline(deadline), 0, math.max(record.attempts - 1, 0)
  return set_pending_until(record, 0)
end

function outcome_handlers.again(_, deadline)
  local record = create_record(resolve_deadline(deadline))
  record.claimed = 1
  return record
end

function outcome_handlers.dead(record, _, cause)
  set_pending_until(record, 0)
  record.phase, record.lapses, record.error = DEAD, 0, cause
  return record
end

function outcome_handlers.release(record, time)
  record.attempts = math.max(record.attempts - 1, 0)
  return set_pending_until(record, resolve_deadline(time))
end

local function settle_claim(key, outcome, record, time, token, cause)
  if not (record and is_leased(record) and record.token == token) then return 'X' end
  if outcome == 'extend' then
    record.next_claim = math.min(now + time, MAX_TIME)
    return record.phase == REPLACED and 'E' or record.phase == CANCELLED and 'F' or 'D', true, record
  elseif record.phase ~= RUNNING then
    return outcome == 'done' and 'D' or 'S', true, end_superseded_run(record)
  elseif outcome == 'quarantine' then
    quarantine_record(key)
    return 'D'
  end
  return 'D', true, outcome_handlers[outcome](record, time, cause)
end

local function fetch_record(key)
  local score = call('ZSCORE', INDEX, key)
  if not score then return nil end
  local record = decode_record(score, call('HGET', STATES, key))
  if not record then quarantine_record(key) end
  return record
end

if ARGV[3] == '1' then allow_writes_at_maxmemory() end
local result_codes, earliest_due = {}, MAX_TIME
for index = 4, #ARGV, 5 do
  local key, name, time, data, detail = unpack(ARGV, index, index + 4)
  local result_code, changed, record
  if operation_handlers[name] then
    result_code, changed, record = operation_handlers[name](fetch_record(key), tonumber(time), data, detail)
  else
    result_code, changed, record = settle_claim(key, name, fetch_record(key), tonumber(time), data, detail)
  end
  result_codes[#result_codes + 1] = result_code
  if changed then
    save_record(key, record)
    if name == 'schedule' then call('HSET', PAYLOADS, key, data) end
    if record and record.phase ~= DEAD then earliest_due = math.min(earliest_due, record.next_claim) end
  end
end
return { table.concat(result_codes), send_signal(earliest_due), quarantined_count }
