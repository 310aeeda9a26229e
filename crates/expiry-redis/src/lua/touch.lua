-- A write with no net effect. A following `WAIT` or `WAITAOF` then covers every earlier write on the server.
-- It begins with a deletion, so that a server at `maxmemory` runs it.
call('HDEL', STATES, '')
call('HSET', STATES, '', '')
call('HDEL', STATES, '')
