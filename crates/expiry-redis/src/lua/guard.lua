-- Returns nil, with nothing changed, unless the shard's `queue` key holds the description that the client opened.
-- That description is the last argument. It is empty if the client has just checked the queue with a separate request.
local expected_description = table.remove(ARGV)
if expected_description ~= '' and call('GET', DESCRIPTION) ~= expected_description then return false end

