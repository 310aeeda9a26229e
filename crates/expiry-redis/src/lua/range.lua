-- Reads a range of the index page by page. A position is a score and a key, so it stays valid when entries are removed.
-- ARGV[1] and ARGV[2]: the score and key of the last entry visited. The key is empty at the start.

-- Lua's `<=` follows the server's locale, whereas a sorted set orders by byte.
local function is_at_or_before(left, right)
  for i = 1, math.min(#left, #right) do
    local difference = string.byte(left, i) - string.byte(right, i)
    if difference ~= 0 then return difference < 0 end
  end
  return #left <= #right
end

-- The rank of the first entry after `score` and `key`, by binary search among the entries with that score.
local function find_next_rank(score, key)
  local low = call('ZCOUNT', INDEX, '-inf', string.format('(%.0f', score))
  local high = call('ZCOUNT', INDEX, '-inf', string.format('%.0f', score))
  while low < high do
    local middle = math.floor((low + high) / 2)
    if is_at_or_before(call('ZRANGE', INDEX, middle, middle)[1], key) then low = middle + 1 else high = middle end
  end
  return low
end

-- Up to `limit` keys from `first_band` to `last_band`, and the position of the last one unless the range has ended.
local function read_page(first_band, last_band, limit)
  local first_rank = find_next_rank(math.max(tonumber(ARGV[1]), first_band * BAND_WIDTH), ARGV[2])
  local end_rank = call('ZCOUNT', INDEX, '-inf', string.format('(%.0f', (last_band + 1) * BAND_WIDTH))
  if first_rank >= end_rank then return {}, false end
  local keys = call('ZRANGE', INDEX, first_rank, math.min(first_rank + limit, end_rank) - 1)
  if first_rank + limit >= end_rank then return keys, false end
  return keys, { math.ceil(tonumber(call('ZSCORE', INDEX, keys[#keys]))), keys[#keys] }
end

