-- Runs every command that a schedule, a claim and a settlement use, on the shard's own keys. No timer has the empty
-- key, and a script is atomic, so no client can see the entry.

-- This changes nothing, but a server at `maxmemory` refuses it as the first write of a script.
call('ZADD', INDEX, 'XX', 0, '')
call('SET', DESCRIPTION, call('GET', DESCRIPTION) or '', 'XX')
call('TIME')
call('ZCARD', INDEX)
call('ZCOUNT', INDEX, 0, 0)
call('ZSCORE', INDEX, '')
call('ZRANGE', INDEX, 0, 0)
call('ZRANGEBYSCORE', INDEX, 0, 0, 'LIMIT', 0, 1)

-- Each removal also runs before its insertion, so that a denied command leaves no entry behind.
call('ZREM', INDEX, '')
call('ZADD', INDEX, 0, '')
call('ZREM', INDEX, '')
for _, hash in ipairs({ PAYLOADS, STATES, QUARANTINE }) do
  call('HEXISTS', hash, '')
  call('HGET', hash, '')
  call('HMGET', hash, '')
  call('HDEL', hash, '')
  call('HSET', hash, '', '')
  call('HDEL', hash, '')
end
